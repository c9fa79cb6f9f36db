"""A sweep cut into parts, for the tasks of a job array."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fqi.sweep.identity import identity
from fqi.sweep.job import Job


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count`, counted from 0."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(
                f"shard must be i/n with i from 0 to n - 1, as in 0/4 to 3/4, not {text!r}"
            )
        return cls(int(match[1]), int(match[2]))

    def select(self, jobs: Sequence[Job]) -> list[Job]:
        """Deal the jobs out in the order of their settings.

        Neither the order of the flags nor what is done changes that. Neighbours in it cost about
        the same, and so do the shards.
        """
        in_order = sorted(
            jobs, key=lambda job: (identity(job.params | {"seed": 0}), job.params["seed"])
        )
        ours = {job.folder for job in in_order[self.index :: self.count]}
        return [job for job in jobs if job.folder in ours]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

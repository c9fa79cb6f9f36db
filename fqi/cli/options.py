"""The flags that every command that makes runs has. They change no result."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fqi.checks import COUNT, require_extra
from fqi.cli.flags import Parser, checked, number
from fqi.cli.outputs import add_overwrite, user_path
from fqi.cores import usable_cores
from fqi.sweep.shards import Shard


@dataclass(frozen=True)
class Options:
    """Where and how to make the runs. `workers` is the most that are made at once."""

    out: Path
    workers: int
    rerun: bool
    overwrite: bool
    verbose: bool
    dry_run: bool
    shard: Shard | None
    scheduler: str | None

    @property
    def makes_all(self) -> bool:
        """Whether every run is made, so that there is something whole to sum up afterwards."""
        return not self.dry_run and self.shard is None


def add_options(parser: Parser, out: str = "runs") -> None:
    add = parser.add_argument
    workers, scheduler, shard = checked(_workers), checked(_scheduler), checked(Shard.parse)
    add("--out", type=user_path, default=Path(out), help=f"results folder [{out}]")
    add("--workers", type=workers, metavar="N", help="cores to use, and so runs at once [all]")
    add("--scheduler", type=scheduler, metavar="ADDRESS", help="Dask's tcp://HOST:PORT, or slurm")
    add("--shard", type=shard, metavar="I/N", help="make only part I of N, counted from 0")
    add("--dry-run", action="store_true", help="count the runs, and write nothing")
    add("--rerun", action="store_true", help="redo finished runs")
    add_overwrite(parser)
    add("--verbose", action="store_true", help="print every row's table")


def take_options(values: dict[str, Any]) -> Options:
    """Remove the options from the parsed flags, which leaves the command's own."""
    given = {field.name: values.pop(field.name) for field in fields(Options)}
    if given["workers"] is None:
        if given["scheduler"] == "slurm":
            raise ValueError("--scheduler slurm needs --workers N, the cores to ask Slurm for")
        given["workers"] = COUNT.high if given["scheduler"] else usable_cores()
    if not given["scheduler"]:
        given["workers"] = min(given["workers"], usable_cores())
    return Options(**given)


def _workers(text: str) -> int:
    return COUNT.integer("workers", number(text))


def _scheduler(text: str) -> str:
    if not re.fullmatch(r"slurm|(\w+://)?[^\s/]+:\d{1,5}", text):
        raise ValueError(
            f"scheduler must be tcp://HOST:PORT, tls://HOST:PORT or slurm, not {text!r}"
        )
    require_extra("dask_jobqueue" if text == "slurm" else "distributed", "cluster")
    return text

"""Which runs differ only in their seed, and the shortest way to tell the groups apart."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fqi.analysis.loading import Run
from fqi.run_folder import DIGEST_SUFFIX, DONE

_ALWAYS_SHOWN = ("env", "wscheme")


@dataclass(frozen=True)
class Group:
    """The seeds of one configuration. `labels` has env, wscheme, and what varies within an env.

    `repeats` are runs of a seed that is already in `runs`, asked for in other words, as with
    `--discount` at the MDP's own. They are no further evidence.
    """

    labels: dict[str, str]
    runs: list[Run]
    repeats: list[Run]

    def count(self, status: str) -> int:
        return sum(run.result["status"] == status for run in self.runs)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group the runs, in the natural order of their labels."""
    names = dict.fromkeys([*_ALWAYS_SHOWN, *(name for run in runs for name in run.params)])
    labels = {
        name: _labels(runs, name)
        for name in names
        if name != "seed" and not name.endswith(DIGEST_SUFFIX)
    }
    envs = labels["env"]
    shown = [
        name
        for name, values in labels.items()
        if name in _ALWAYS_SHOWN or len(set(zip(envs, values, strict=True))) > len(set(envs))
    ]
    members = defaultdict(list)
    for i, run in enumerate(runs):
        members[tuple(labels[name][i] for name in shown)].append(run)
    return [
        Group(dict(zip(shown, key, strict=True)), *_one_per_seed(members[key]))
        for key in sorted(members, key=lambda key: [_natural(label) for label in key])
    ]


def _one_per_seed(runs: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """A run for each seed, one that came to its end if there is any; and the others."""
    chosen: dict[object, Run] = {}
    for run in runs:
        seed = run.params.get("seed", run.name)
        if seed not in chosen or chosen[seed].result["status"] not in DONE:
            chosen[seed] = run
    names = {run.name for run in chosen.values()}
    return list(chosen.values()), [run for run in runs if run.name not in names]


def _labels(runs: Sequence[Run], name: str) -> list[str]:
    """A setting in each run. A file loses its folders, and gains its digest if it has a twin."""
    files = []
    for run in runs:
        label, digest = str(run.params.get(name, "")), run.params.get(name + DIGEST_SUFFIX)
        files.append((re.sub(r"^.*/(?=[^/]*\.(py:|\w+$))", "", label) if digest else label, digest))
    versions = defaultdict(set)
    for label, digest in files:
        versions[label].add(digest)
    return [
        f"{label}@{digest[:6]}" if digest and len(versions[label]) > 1 else label
        for label, digest in files
    ]


def _natural(label: str) -> list[str | float]:
    """A sort key that puts 4x4 before 16x16."""
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", label)
    return [float(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

"""A run's identity: its params.json, and the folder that holds it.

Two runs are the same if they use the same value of every setting, and the same content of all that
those name. What today's defaults are, who chose a value and where a file lies make no difference.
"""

import hashlib
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.envs import ENVIRONMENTS, Source
from fqi.envs.loading import is_data_file, spelled_one_way
from fqi.files import expand_home
from fqi.learning.oracle import Oracle
from fqi.mdp import MDP
from fqi.registry import Part, SourceFile
from fqi.run_folder import (
    AUTOMATIC,
    DIGEST_SUFFIX,
    KIND,
    RESULT_FILE,
    read_params,
    with_kind,
    without_folders,
)
from fqi.runs.job import Job, Task

Params = dict[str, Any]

_SLUG_LENGTH = 100
_RUN_FOLDER = re.compile(r".+-[0-9a-f]{10}")  # one that the user has renamed is no sweep's to touch


@dataclass(frozen=True)
class Named:
    """What a setting names. The `digest` is of its content, or is a built-in's revision."""

    name: str
    digest: str | None = None


@dataclass(frozen=True)
class Description:
    """A task with its params.json, and the readable start of its folder's name."""

    task: Task
    params: Params
    slug: str


def describe(
    task: Task,
    given: Mapping[str, Any],
    *,
    kind: str,
    defaults: Mapping[str, Any],
    named: Mapping[str, Named],
    resolved: Mapping[str, Any],
    leading: Sequence[str],
    oracle: Oracle | None,
) -> Description:
    """`resolved` has the values that are really used of the settings that fqi may choose.

    The slug has the `leading` settings, the seed, and whatever else is not at its default.
    """
    asked = {**given, **{setting: it.name for setting, it in named.items()}}
    digests = {setting + DIGEST_SUFFIX: it.digest for setting, it in named.items() if it.digest}
    if oracle and oracle.is_short_sighted:  # revision 1 normalised its returns by the expert's
        digests["discount" + DIGEST_SUFFIX] = "r2"
    automatic = [name for name in resolved if asked[name] in (None, "auto")]
    params = with_kind(kind, {**asked, **resolved, **digests, AUTOMATIC: automatic})

    shown = _with_short_names(asked | digests)
    words = [*(shown[name] for name in leading), f"seed{shown['seed']}"]
    for name in asked:
        if name not in (*leading, "seed") and asked[name] != defaults.get(name):
            words.append(f"{name}_{shown[name]}")
    slug = "-".join(re.sub(r"[^\w.]+", "_", w.replace("*", "_star"), flags=re.ASCII) for w in words)
    return Description(task, params, slug.lstrip(".")[:_SLUG_LENGTH])


def identity(params: Mapping[str, Any]) -> str:
    """A text that is the same for two runs exactly if they are the same run."""
    counted = {
        name: x for name, x in _with_short_names(params).items() if name not in (AUTOMATIC, KIND)
    }
    return json.dumps(counted, sort_keys=True)


def place_jobs(runs: Iterable[Description], out: Path) -> list[Job]:
    """A job for each distinct run: in the folder whose params.json describes it, or a new one."""
    taken, existing = _survey(out)
    jobs: dict[str, Job] = {}
    for run in runs:
        key = identity(run.params)
        if key in jobs:
            continue
        if key in existing:
            folder = max(existing[key], key=lambda folder: (folder / RESULT_FILE).exists())
        else:
            digests = (digest_of(key + "+" * attempt) for attempt in itertools.count())
            names = (f"{run.slug}-{digest[:10]}" for digest in digests)
            folder = out / next(name for name in names if name not in taken)
        jobs[key] = Job(run.task, folder, run.params)
    return list(jobs.values())


def name_mdp(source: Source, mdp: MDP) -> Named:
    """The MDP that was built counts, not the text that it was built from.

    The suite is known by its names, as its last digits may differ between machines.
    """
    if is_data_file(source):
        return Named(spelled_one_way(source), mdp._digest())
    part = ENVIRONMENTS.resolve(source)
    if not part.is_builtin:
        return Named(part.name, mdp._digest())
    return Named(part.name, revision_digest(part.revision))


def name_part(part: Part | SourceFile) -> Named:
    """A plugin counts with its code, what it imports of the user's, and its arguments' files."""
    if isinstance(part, SourceFile):
        return Named(str(part.path), digest_of(part.code))
    if part.is_builtin:
        return Named(part.name, revision_digest(part.revision))
    part.load()  # which may find further imports
    contents = [part.code(), *part.imported_code(), *named_files(part.arguments)]
    return Named(part.name, digest_of(*contents))


def named_files(value: object) -> Iterator[bytes]:
    """The content of each file that a part's arguments name, also within a list or a dict."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=repr)]
    if isinstance(value, list | tuple):
        for each in value:
            yield from named_files(each)
    elif isinstance(value, str) and os.path.isfile(path := expand_home(value)):  # noqa: PTH113
        yield path.read_bytes()


def name_features(part: Part, mdp: MDP) -> Named:
    """A user's features count by their values, which `mdp` has."""
    if part.is_builtin or mdp.features is None:
        return name_part(part)
    return Named(part.name, digest_of(mdp.features.tobytes()))


def join(several: Sequence[Named]) -> Named:
    """One name for a setting with several parts, as `diagnostic` has."""
    if len(several) == 1:
        return several[0]
    name = " ".join(each.name for each in several)
    if not any(each.digest for each in several):
        return Named(name)
    short_names = [without_folders(each.name) for each in several]
    return Named(name, digest_of(*short_names, *(each.digest or "" for each in several)))


def revision_digest(revision: int) -> str | None:
    """None for the first."""
    return f"r{revision}" if revision > 1 else None


def digest_of(*contents: str | bytes) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(hashlib.sha256(os.fsencode(content)).digest())
    return digest.hexdigest()[:16]


def _with_short_names(params: Mapping[str, Any]) -> Params:
    short = dict(params)
    for name, value in params.items():
        if name + DIGEST_SUFFIX in params:
            short[name] = without_folders(str(value))
    return short


def _survey(out: Path) -> tuple[set[str], dict[str, list[Path]]]:
    """The names of the folders that hold a run, and those folders by their run's identity."""
    taken, existing = set(), defaultdict(list)
    for folder in sorted(out.glob("*")):
        if _RUN_FOLDER.fullmatch(folder.name) and (params := read_params(folder)):
            taken.add(folder.name)
            existing[identity(params)].append(folder)
    return taken, existing

"""A run's identity: its params.json, and the folder that holds it.

Two runs are the same if they use the same value of every setting, and the same content of all that
those name. What today's defaults are, who chose a value and where a file lies make no difference.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    """What a kind of run tells the harness about one combination of its settings."""

    kind: str
    task: Task
    settings: Mapping[str, Any]  # all of them, as asked for; an idle one is at its default
    defaults: Mapping[str, Any]
    idle: Mapping[str, str]  # the settings that the run does not read, and what each is for
    named: Mapping[str, Named]  # the settings that name a part, an MDP or a file
    resolved: Mapping[str, Any]  # the values that are used of the settings that fqi may choose
    leading: Sequence[str]  # the settings with which its folder's name begins
    oracle: Oracle | None

    def with_seed(self, seed: int) -> "PlannedRun":
        """The same run under another seed, which needs no new plan."""
        settings = {**self.settings, "seed": seed}
        return replace(self, task=self.task.with_seed(seed), settings=settings)

    def params(self) -> Params:
        """The content of its params.json."""
        asked = self._asked()
        automatic = [name for name in self.resolved if asked[name] in (None, "auto")]
        params = {**asked, **self.resolved, **self._digests(), AUTOMATIC: automatic}
        return with_kind(self.kind, params)

    def slug(self) -> str:
        """The start of its folder's name: the leading settings, the seed, and any that are set."""
        asked = self._asked()
        shown = _with_short_names(asked | self._digests())
        words = [shown[name] for name in self.leading]
        words.append(f"seed{shown['seed']}")
        for name, value in asked.items():
            if name not in (*self.leading, "seed") and value != self.defaults.get(name):
                words.append(f"{name}_{shown[name]}")
        return "-".join(map(_safe_in_a_path, words)).lstrip(".")[:_SLUG_LENGTH]

    def _asked(self) -> Params:
        names = {setting: named.name for setting, named in self.named.items()}
        return {**self.settings, **names}

    def _digests(self) -> Params:
        digests = {setting: named.digest for setting, named in self.named.items()}
        if self.oracle and self.oracle.is_short_sighted:
            digests["discount"] = "r2"  # revision 1 normalised its returns by the expert's
        return {setting + DIGEST_SUFFIX: digest for setting, digest in digests.items() if digest}


def identity(params: Mapping[str, Any]) -> str:
    """A text that is the same for two runs exactly if they are the same run.

    The kind is left out: the names of the settings already tell the kinds apart.
    """
    counted = _with_short_names(params)
    for name in (AUTOMATIC, KIND):
        counted.pop(name, None)
    return json.dumps(counted, sort_keys=True)


def place_jobs(runs: Iterable[PlannedRun], out: Path) -> list[Job]:
    """A job for each distinct run: in the folder whose params.json describes it, or a new one."""
    existing = _folders_by_identity(out)
    taken = {folder.name for folders in existing.values() for folder in folders}
    jobs: dict[str, Job] = {}
    for run in runs:
        params = run.params()
        key = identity(params)
        if key in jobs:
            continue
        if key in existing:  # of several copies, prefer one that came to its end
            folder = max(existing[key], key=lambda copy: (copy / RESULT_FILE).exists())
        else:
            folder = out / _free_name(run.slug(), key, taken)
        jobs[key] = Job(run.task, folder, params)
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
    return Named(part.name, _revision_digest(part.revision))


def name_part(part: Part | SourceFile) -> Named:
    """A plugin counts with its code, what it imports of the user's, and its arguments' files."""
    if isinstance(part, SourceFile):
        return Named(str(part.path), digest_of(part.code))
    if part.is_builtin:
        return Named(part.name, _revision_digest(part.revision))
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


def name_several(several: Sequence[Named]) -> Named:
    """One name for a setting with several parts, as `diagnostic` has."""
    if len(several) == 1:
        return several[0]
    name = " ".join(each.name for each in several)
    if not any(each.digest for each in several):
        return Named(name)
    short_names = [without_folders(each.name) for each in several]
    return Named(name, digest_of(*short_names, *(each.digest or "" for each in several)))


def digest_of(*contents: str | bytes) -> str:
    """A fingerprint of these contents, in this order."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(hashlib.sha256(os.fsencode(content)).digest())
    return digest.hexdigest()[:16]


def _revision_digest(revision: int) -> str | None:
    """A built-in's first revision has no digest."""
    return f"r{revision}" if revision > 1 else None


def _with_short_names(params: Mapping[str, Any]) -> Params:
    """A file that counts by its digest is named without the folder that it lies in."""
    short = dict(params)
    for name, value in params.items():
        if name + DIGEST_SUFFIX in params:
            short[name] = without_folders(str(value))
    return short


def _safe_in_a_path(word: str) -> str:
    return re.sub(r"[^\w.]+", "_", word.replace("*", "_star"), flags=re.ASCII)


def _free_name(slug: str, key: str, taken: Container[str]) -> str:
    """The slug and a hash of the identity, or another hash if a different run has that name."""
    while True:
        name = f"{slug}-{digest_of(key)[:10]}"
        if name not in taken:
            return name
        key += "+"


def _folders_by_identity(out: Path) -> dict[str, list[Path]]:
    folders = defaultdict(list)
    for folder in sorted(out.glob("*")):
        if _RUN_FOLDER.fullmatch(folder.name) and (params := read_params(folder)):
            folders[identity(params)].append(folder)
    return folders

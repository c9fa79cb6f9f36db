"""A run's identity: its folder's name, `<slug>-<hash>`, and its params.json.

The hash covers the settings that were asked for and the content of the files that they name, but
not where those files are. Settings at their default are left out, so a new one changes no name.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fqi.envs import ENVIRONMENTS, identify_data
from fqi.fitted.plan import Plan
from fqi.fitted.settings import Settings
from fqi.registry import Part, SourceFile
from fqi.run_folder import DIGEST_SUFFIX

_DEFAULTS = {field.name: field.default for field in fields(Settings)}
_SLUG_LENGTH = 100


@dataclass(frozen=True)
class Identity:
    """What a setting names: as it was spelled, without its folders, and its file's digest."""

    name: str
    short_name: str
    digest: str | None = None


def identify_source(source: str) -> Identity:
    """The identity of a suite name, a data file, a Gymnasium table or a user's function."""
    data = identify_data(source)
    return Identity(*data) if data else identify(ENVIRONMENTS.resolve(source))


def describe(plan: Plan, files: Mapping[str, Identity]) -> tuple[str, dict[str, Any]]:
    """The name of a run's folder, and every setting with the value that the run really uses.

    `files` identifies the env, and the data if it is a file.
    """
    named = {
        setting: _joined([identify(part) for part in parts])
        for setting, parts in itertools.groupby(plan.parts, lambda part: part.kind)
    } | dict(files)
    given = {name: getattr(plan.settings, name) for name in _DEFAULTS} | {"arch": plan.arch.name}
    name, params = name_run(given, _DEFAULTS, named, ("env", "wscheme", "arch"))
    resolved = {"discount": plan.mdp.discount, "horizon": plan.mdp.horizon, "backend": plan.backend}
    return name, params | resolved


def name_run(
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    named: Mapping[str, Identity],
    leading: Sequence[str],
) -> tuple[str, dict[str, Any]]:
    """A folder's name, which starts with the `leading` settings and the seed, and its params."""
    digests = {setting + DIGEST_SUFFIX: it.digest for setting, it in named.items() if it.digest}
    asked = {**given, **{setting: it.short_name for setting, it in named.items()}}
    changed = {name: value for name, value in asked.items() if value != defaults.get(name)}
    fingerprint = hashlib.sha256(json.dumps(changed | digests, sort_keys=True).encode())

    words = [*(asked[name] for name in leading), f"seed{asked['seed']}"]
    words += [f"{name}_{x}" for name, x in changed.items() if name not in (*leading, "seed")]
    slug = "-".join(re.sub(r"[^\w.]+", "_", w.replace("*", "_star"), flags=re.ASCII) for w in words)

    params = {**given, **{setting: it.name for setting, it in named.items()}, **digests}
    return f"{slug.lstrip('.')[:_SLUG_LENGTH]}-{fingerprint.hexdigest()[:10]}", params


def _joined(several: Sequence[Identity]) -> Identity:
    """One identity for a setting with several parts, as `diagnostic` has."""
    digests = "".join(each.digest or "" for each in several)
    if len(several) > 1 and digests:
        digests = hashlib.sha256(digests.encode()).hexdigest()[:16]
    names, short_names = ([getattr(x, name) for x in several] for name in ("name", "short_name"))
    return Identity(" ".join(names), " ".join(short_names), digests or None)


def identify(part: Part | SourceFile) -> Identity:
    """The identity of a part, or of a file of data."""
    if isinstance(part, SourceFile):
        return Identity(str(part.path), part.path.name, hashlib.sha256(part.code).hexdigest()[:16])
    if part.file is None:
        return Identity(part.name, part.name)
    typed_path = str(part.source).rpartition(":")[0]
    short_name = Path(typed_path).name + part.name.removeprefix(typed_path)
    return Identity(part.name, short_name, identify(part.file).digest)

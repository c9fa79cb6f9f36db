"""Where the checkpoints of runs are. A file under any other name is the user's.

Checkpoint files: written whole or not at all, and read without running any code.

Checkpoints of version 1, read so that the agent is rebuilt as it was trained.

Such a checkpoint holds every setting that existed then, so a changed default needs nothing here.

Agents in checkpoints, which hold the settings to rebuild them with.

A built-in is stored by its name in the catalog, never by its module, so its code may move.

The checkpoints in a run's folder: periodic ones, the best one, and the one to resume from.
"""

import io
import math
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from fqi.checks import check_version
from fqi.deep.agent import Agent, RunState, built_agent
from fqi.deep.catalog import AGENTS
from fqi.deep.plan import Plan, make_plan, settings_class
from fqi.deep.settings import inputs_of
from fqi.deep.trained import Trained
from fqi.files import expand_home, reading, replacing
from fqi.learning.devices import checked_device

CHECKPOINTS = "checkpoints"
BEST = re.compile(r"best-[+-](?:\d+\.\d{3}|inf)-step-(\d+)\.pt")
PERIODIC = re.compile(r"step-(\d{10})\.pt")


def find_runs(path: Path) -> list[Path]:
    """The deep runs in a folder, sorted by name. A run or a checkpoint is itself."""
    is_one = (path / CHECKPOINTS).is_dir()  # though a rerun that is under way lies inside it
    runs = [] if is_one else sorted(place.parent for place in path.glob(f"*/{CHECKPOINTS}"))
    return runs or [path]


def find_checkpoint(path: Path) -> Path:
    """A file is itself. A run gives its best, or else its last, and so does a folder of one run."""
    if not path.is_dir():
        return path
    runs = find_runs(path)
    if len(runs) > 1:
        raise ValueError(f"{path} holds {len(runs)} deep runs; name one, such as {runs[0]}")
    candidates = [*checkpoints_of(runs[0], PERIODIC), *checkpoints_of(runs[0], BEST)]
    for candidate in reversed(candidates):
        if _is_usable(candidate):
            return candidate
    raise ValueError(f"{path} holds no checkpoint" + (" that is whole" if candidates else ""))


def kept_checkpoints(run: Path) -> list[Path]:
    """A run's periodic checkpoints that are whole, oldest first."""
    return list(filter(_is_usable, checkpoints_of(run, PERIODIC))) or [find_checkpoint(run)]


def checkpoints_of(run: Path, kind: re.Pattern[str]) -> list[Path]:
    """Oldest first. `run` may also be its folder of checkpoints."""
    steps = {}
    for path in [*run.glob("*.pt"), *(run / CHECKPOINTS).glob("*.pt")]:
        if match := kind.fullmatch(path.name):
            steps[path] = int(match[1])
    return sorted(steps, key=steps.__getitem__)


def is_whole(file: Path | BinaryIO) -> bool:
    """Whether a checkpoint's checksums hold, which torch itself does not compare."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except Exception:  # damage shows as nearly any kind
        return False


def _is_usable(path: Path) -> bool:
    if not (whole := is_whole(path)):
        warnings.warn(f"{path} is damaged, and is passed over", stacklevel=3)
    return whole


FORMAT_VERSION = 2

_FIELDS = {"agent": str, "settings": dict, "objects": list, "env_steps": int, "state": dict}
_ARRAY = "numpy.ndarray"  # the one key of a dict that stands for an array
_DAMAGED = "it is damaged, or not a checkpoint"
_PLAIN = (type(None), bool, int, float, str, bytes)


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    packed = pack({"format_version": FORMAT_VERSION, **content})
    with replacing(path) as file:
        try:
            torch.save(packed, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: str | os.PathLike[str], data: bytes | None = None) -> dict[str, Any]:
    """`data` is the file's content, if it has been read already."""
    where = expand_home(path)
    with reading(path), where.open("rb") if data is None else io.BytesIO(data) as file:
        content = _load(file)
        content = content if isinstance(content, dict) else {}
        version = content.get("format_version", 1)
        check_version(version, FORMAT_VERSION)
        if not all(isinstance(content.get(name), kind) for name, kind in _FIELDS.items()):
            raise ValueError("it is a torch file, but not one of fqi's checkpoints")
        if version == 1:
            content = from_version_1(content)
        return unpack(content)  # type: ignore[no-any-return]


def pack(value: Any) -> Any:
    """What torch loads with weights_only. Anything that it would not load is refused now."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(np.require(value, requirements=("C", "W")))}
    if isinstance(value, Mapping):
        return {pack(key): pack(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    raise ValueError(
        f"a checkpoint cannot hold a {type(value).__name__}: get_state must return tensors, "
        "arrays, numbers and text, in dicts, lists and tuples"
    )


def is_finite(state: Any) -> bool:
    """Whether no number in an agent's state is nan or infinite."""
    if isinstance(state, Mapping | list | tuple):
        return all(map(is_finite, state.values() if isinstance(state, Mapping) else state))
    if isinstance(state, torch.Tensor):
        return bool(state.isfinite().all())
    return not isinstance(state, float | np.floating | np.ndarray) or bool(np.isfinite(state).all())


def unpack(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get(_ARRAY), torch.Tensor):
            return value[_ARRAY].numpy()
        return {key: unpack(x) for key, x in value.items()}
    return type(value)(map(unpack, value)) if type(value) in (list, tuple) else value


def _load(file: BinaryIO) -> Any:
    if not is_whole(file):
        raise ValueError(_DAMAGED)
    try:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds Python objects, so it is not one of fqi's checkpoints") from None
    except Exception:  # damage shows as nearly any kind
        raise ValueError(_DAMAGED) from None


VERSION_1_DISCOUNT = 0.99  # where neither the run nor its MDP stated one

_DQN = {"optimizer_eps": 1e-8, "max_grad_norm": 0.0}
_ACTOR_CRITIC = {"normalize_returns": False, "anneal": False}
# For each built-in agent: the settings that were added since, with the values that it had then.
_ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": _DQN,
    "c51": _DQN,
    "qrdqn": _DQN,
    "rainbow": _DQN,
    "a2c": _ACTOR_CRITIC,
    "a3c": _ACTOR_CRITIC,
    "a3c-grad": _ACTOR_CRITIC,
    "elastic": _ACTOR_CRITIC | {"optimizer": "sgd", "ent_wt": 0.0},
}


def settings_of_version_1(agent: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's settings for the agent that version 1 made of the `stored` ones."""
    return _ADDED_SETTINGS.get(agent, {}) | dict(stored)


def from_version_1(content: Mapping[str, Any]) -> dict[str, Any]:
    """`legacy` stands for what no setting says: see `Problem`. The discount may still be None."""
    settings = settings_of_version_1(content["agent"], content["settings"])
    return {**content, "settings": settings, "legacy": True}


_MAY_NAME_CODE = {"agent", "env", "features", "arch"}


def write_agent(
    path: Path, plan: Plan, env_steps: int, state: Mapping[str, Any], **more: Any
) -> None:
    """A setting that was a Python object is left out, and listed unless it is the default."""
    values = {k: os.fspath(x) if isinstance(x, os.PathLike) else x for k, x in plan.values.items()}
    values["discount"] = plan.problem.discount
    plain = {name: x for name, x in values.items() if isinstance(x, str | int | float | None)}
    objects = [k for k, x in values.items() if k not in plain and not _same(x, plan.defaults[k])]
    objects += ["agent"] * (not isinstance(plan.agent.source, str))
    about: dict[str, Any] = {"agent": plan.agent.name, "settings": plain, "objects": objects}
    about |= {"legacy": plan.problem.legacy, "env_steps": env_steps, "state": state}
    write_checkpoint(path, about | more)


def load(path: str | os.PathLike[str], *, trust: bool = False, **settings: Any) -> Trained:
    """The agent in a checkpoint, or in a run's best. `settings` take the place of the saved ones.

    A checkpoint that names a file or module of code is loaded only with `trust`, as that runs it.
    """
    agent, plan = restore(find_checkpoint(expand_home(path)), settings, trust=trust)
    return Trained(agent, plan.problem)


def restore(
    path: str | os.PathLike[str],
    changes: Mapping[str, Any],
    *,
    trust: bool,
    data: bytes | None = None,
) -> tuple[Agent, Plan]:
    saved = read_checkpoint(path, data)
    if not is_finite(saved["state"]):
        warnings.warn(f"{path} holds numbers that are not finite: its run diverged", stacklevel=3)
    with reading(path):
        settings = _settings(saved, changes, trust)
    plan = _plan(settings.pop("agent"), settings, legacy=bool(saved.get("legacy")))
    with built_agent(plan, checked_device(plan.device), RunState(saved["env_steps"])) as (agent, _):
        try:
            agent.set_state(saved["state"])
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(f"{path} does not fit this agent and environment: {cause}") from None
    return agent, plan


def _plan(agent: object, settings: dict[str, Any], *, legacy: bool) -> Plan:
    plan = make_plan(agent, settings, legacy=legacy)
    if legacy and plan.problem.mdp and "discount" not in plan.problem.mdp._stated:
        return make_plan(agent, settings | {"discount": VERSION_1_DISCOUNT}, legacy=True)
    return plan


def _settings(saved: Mapping[str, Any], changes: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    """With "agent" among them. One that a plugin has added since is left to its default."""
    settings = {"agent": saved["agent"], **saved["settings"], "device": "auto", **changes}
    lost = set(saved["objects"]) - changes.keys()
    for name in sorted(_MAY_NAME_CODE - changes.keys()):
        if name in lost:
            raise _lost(name)
        if not trust and _names_code(value := settings.get(name)):
            raise ValueError(
                f"its {name} is {value!r}, and loading would run that code; "
                "if you trust it, add --trust (in Python, trust=True)"
            )
    name = settings["agent"]
    if "agent" not in changes and not (_names_code(name) or _is_installed(name)):
        raise ValueError(f"its agent {name!r} is unknown; upgrade fqi, or install that plugin")
    kind = settings_class(AGENTS.resolve(name))
    if unknown := saved["settings"].keys() - kind.__dataclass_fields__.keys():
        raise ValueError(f"its setting {min(unknown)!r} is unknown; upgrade fqi, or its plugin")
    if lost := lost - inputs_of(kind).keys():
        raise _lost(min(lost))
    return {name: x for name, x in settings.items() if name not in inputs_of(kind)}


def _same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _lost(name: str) -> ValueError:
    return ValueError(f"its {name} was a Python object; give it again, as {name}=")


def _is_installed(agent: str) -> bool:
    name = AGENTS.parse(agent)[0]
    return name in AGENTS.builtins or name in AGENTS.entry_points()


def _names_code(value: object) -> bool:
    """file.py:attr, module:attr, or gym:module:ID, which also imports."""
    return isinstance(value, str) and ":" in re.sub(r"^(gym|atari):", "", value)


RESUME_FILE = "resume.pt"

_LARGEST_SAVED_REPLAY = 10**9


class Keeper:
    """`saved` is what an earlier attempt left to resume from, if it left anything."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._resume_file = folder / CHECKPOINTS, folder / RESUME_FILE
        self._plan = plan
        self.saved = self._read_saved()
        self._folder.mkdir(exist_ok=True)
        for path in [*self._kept(PERIODIC), *self._kept(BEST)]:
            if self.saved is None or not is_whole(path):
                path.unlink()
        best = map(read_checkpoint, self._kept(BEST))
        self._best = max((it["returns"] for it in best if it["settled"]), default=-math.inf)

    def keep(self, agent: Agent, env_steps: int, **more: Any) -> None:
        self._write(self._folder / f"step-{env_steps:010}.pt", agent, env_steps, **more)
        for older in self._kept(PERIODIC)[: -self._plan.values["kept_checkpoints"]]:
            older.unlink()

    def keep_if_best(self, agent: Agent, env_steps: int, returns: float, *, settled: bool) -> None:
        """The new best is whole before the old one goes. A mean of few games sets no record."""
        if returns > self._best:
            path = self._folder / f"best-{returns:+.3f}-step-{env_steps}.pt"
            self._write(path, agent, env_steps, returns=returns, settled=settled)
            self._best = returns if settled else -math.inf
            for older in set(self._kept(BEST)) - {path}:
                older.unlink()

    def keep_for_resuming(self, agent: Agent, state: RunState, runner: Mapping[str, Any]) -> None:
        """The periodic checkpoint gets the log too, so that it can stand in for this one."""
        fits = sum(replay.nbytes for replay in state.buffers) <= _LARGEST_SAVED_REPLAY
        replays = [replay.get_state() for replay in state.buffers] if fits else []
        self._write(self._resume_file, agent, state.env_steps, runner=runner, replays=replays)
        self.keep(agent, state.env_steps, runner=runner, replays=[])

    def keep_ending(self, env_steps: int, runner: Mapping[str, Any]) -> None:
        """Only the log, in case the process dies before the run is recorded as done."""
        write_agent(self._resume_file, self._plan, env_steps, {}, runner=runner)

    def _write(self, path: Path, agent: Agent, env_steps: int, **more: Any) -> None:
        write_agent(path, self._plan, env_steps, agent.get_state(), **more)

    def _kept(self, kind: re.Pattern[str]) -> list[Path]:
        return checkpoints_of(self._folder, kind)

    def _read_saved(self) -> dict[str, Any] | None:
        if not self._resume_file.exists():
            return None
        if not is_whole(self._resume_file):
            for path in filter(is_whole, reversed(self._kept(PERIODIC))):
                if "runner" in (saved := read_checkpoint(path)):
                    return saved
        try:
            if "runner" not in (saved := read_checkpoint(self._resume_file)):
                raise ValueError(f"{self._resume_file}: it is a checkpoint without a run's log")
        except ValueError as error:
            raise ValueError(f"{error}; delete it to start this run again") from None
        return saved

"""Agents in checkpoints, which hold the settings to rebuild them with.

A built-in is stored by its name in the catalog, never by its module, so its code may move.
"""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fqi.deep.agent import Agent
from fqi.deep.catalog import AGENTS
from fqi.deep.plan import Plan, make_plan, settings_class
from fqi.deep.settings import inputs_of
from fqi.deep.storage.checkpoints import is_finite, read_checkpoint, write_checkpoint
from fqi.deep.storage.finding import find_checkpoint
from fqi.deep.storage.migrating import VERSION_1_DISCOUNT
from fqi.deep.trained import Trained
from fqi.envs.origin import reading
from fqi.files import expand_home
from fqi.learning.devices import checked_device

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
    with plan.built(checked_device(plan.device), saved["env_steps"]) as (agent, _):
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

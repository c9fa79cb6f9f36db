"""An agent from its checkpoint, which holds the settings to rebuild it with."""

import os
import re
from collections.abc import Mapping
from typing import Any

from fqi.deep.agent import Agent
from fqi.deep.catalog import AGENTS
from fqi.deep.checkpoints import read_checkpoint
from fqi.deep.plan import Plan, default_values, make_plan
from fqi.devices import checked_device

_MAY_NAME_CODE = ("env", "features", "arch")


def load(path: str | os.PathLike[str], *, trust: bool = False, **settings: Any) -> Any:
    """The agent in a checkpoint. `settings` take the place of the saved ones.

    A checkpoint that names a file or module of code is loaded only with `trust`, as that runs it.
    """
    return restore(path, settings, trust=trust)[0]


def restore(
    path: str | os.PathLike[str], changes: Mapping[str, Any], *, trust: bool
) -> tuple[Agent, Plan]:
    saved = read_checkpoint(path)
    kept = {"agent": saved["agent"], **saved["settings"], "device": "auto"}
    for name in ("agent", *_MAY_NAME_CODE):
        if not trust and name not in changes and _names_code(value := kept.get(name)):
            raise ValueError(
                f"{path}: its {name} is {value!r}, and loading would run that code; "
                "if you trust it, add --trust (in Python, trust=True)"
            )
    agent = AGENTS.resolve(kept.pop("agent"))
    for name in getattr(agent.load(), "_inputs", {}):  # only learning needs their files
        kept[name] = default_values(agent, small=False)[name]
    plan = make_plan(agent.name, kept | dict(changes))
    with plan.built(checked_device(plan.settings.device), saved["env_steps"]) as (built, _):
        try:
            built.set_state(saved["state"])
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(f"{path} does not fit this agent and environment: {cause}") from None
    return built, plan


def _names_code(value: object) -> bool:
    """file.py:attr, module:attr, or gym:module:ID, which also imports."""
    return isinstance(value, str) and ":" in re.sub(r"^(gym|atari):", "", value)

"""Deep RL: agents as plugins on one runner, scored against Q* wherever the MDP is known."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fqi.deep.agent import Context
    from fqi.deep.checkpoints import load
    from fqi.deep.replay import Replay
    from fqi.deep.runner import Result, run
    from fqi.deep.settings import Settings, as_input
    from fqi.deep.step import Step
    from fqi.fields import setting

__all__ = ["Context", "Replay", "Result", "Settings", "Step", "as_input", "load", "run", "setting"]

_HOMES = {
    "Context": "fqi.deep.agent",
    "Replay": "fqi.deep.replay",
    "Result": "fqi.deep.runner",
    "Settings": "fqi.deep.settings",
    "Step": "fqi.deep.step",
    "as_input": "fqi.deep.settings",
    "load": "fqi.deep.checkpoints",
    "run": "fqi.deep.runner",
    "setting": "fqi.fields",
}


def __getattr__(name: str) -> Any:
    """Load on first use, so that listing the agents does not import torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fqi.deep' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

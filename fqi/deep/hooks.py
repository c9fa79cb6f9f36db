"""The four places where a built-in agent may depart from the door that plugins use.

None of this is public. An agent that needs one sets `_hooks = Hooks(...)` in its class.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.deep.envs.problems import Problem

Advance = Callable[[], None]  # takes a run further, and counts that in ctx.env_steps


@dataclass(frozen=True)
class Hooks:
    # From the agent's settings to its environments: gcsl.
    load_problem: Callable[[Any], Problem] | None = None
    # In place of stepping environments through `act` and `learn`: a3c, elastic and td-lambda.
    drive: Callable[[Any, Any], AbstractContextManager[Advance]] | None = None
    # A row's columns, given whether an evaluation is due, for an agent that cannot be scored by
    # playing for the environment's rewards. Its best row is by `returns_eval`: gcsl and td-lambda.
    score: Callable[[Any, bool], Mapping[str, float]] | None = None
    # Write the agent's own files into its folder, before each checkpoint: elastic and td-lambda.
    save: Callable[[Any, Path], None] | None = None


def hooks_of(agent: object) -> Hooks:
    """Of an agent or its class. A plugin may use the name `_hooks` for anything else."""
    hooks = getattr(agent, "_hooks", None)
    return hooks if isinstance(hooks, Hooks) else Hooks()

"""What an agent must do, and what it is given."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi.checks import COUNT
from fqi.deep.bodies import Linear, as_tensor, make_body
from fqi.deep.step import Array, Step

if TYPE_CHECKING:
    from fqi.deep.plan import Plan


class Agent(Protocol):
    """A class that is built as Agent(ctx). See docs/deep/own-agent.md."""

    def act(self, observations: Array, *, greedy: bool = False) -> Array:
        """An action for each row. A greedy call takes any number of rows, and changes nothing.

        Where actions can be forbidden, an `act` that has a parameter `allowed` gets their mask.
        """

    def learn(self, step: Step) -> None:
        """Take in what the last actions led to."""

    def get_state(self) -> dict[str, Any]:
        """Tensors, arrays, numbers and text, in dicts, lists and tuples."""

    def set_state(self, state: Mapping[str, Any]) -> None: ...


class Stored(Protocol):
    """A replay, as the runner sees it."""

    _nbytes: int  # when it is full

    def _get_state(self) -> dict[str, Any]: ...

    def _set_state(self, state: Mapping[str, Any]) -> None: ...


class Context:
    """An agent's view of its run. `env_steps` includes the step that `learn` is given."""

    def __init__(self, plan: "Plan", device: torch.device, rng: np.random.Generator) -> None:
        self.settings: Any = plan.settings
        self.observation_space = plan.problem.observation_space
        self.action_space = plan.problem.action_space
        self.has_images = plan.problem.has_images
        self.discount = plan.problem.discount
        self.mdp = plan.problem.mdp
        self.device, self.rng = device, rng
        self.env_steps = 0
        self._problem, self._arch, self._inputs = plan.problem, plan.arch, plan.inputs
        self._plan = plan
        self._folder: Path | None = None  # the run's, if it has one
        self._recorded: dict[str, deque[Any]] = {}
        self._replays: list[Stored] = []  # each adds itself, and is then saved for resuming
        self._reserved_bytes = 0  # for those, and for any other buffer

    @property
    def num_actions(self) -> int:
        """Asking for it refuses an environment whose actions are not discrete."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(
                f"it needs discrete actions, but those of {self.settings.env} are a "
                f"{type(self.action_space).__name__} of shape {self.action_space.shape}"
            )
        return int(self.action_space.n)

    def body(self, linear: Linear = nn.Linear) -> tuple[nn.Module, int]:
        """A new module of the run's `arch`, on the CPU, and how many features it puts out."""
        return make_body(self._arch, self._problem, linear)

    def tensor(self, values: Any) -> Tensor:
        """An array on the run's device. Floats become float32."""
        return as_tensor(values, self.device)

    def record(self, key: str, value: Any, *, n: int = 100) -> None:
        """Log a column as the mean of its last `n` values. A tensor is read only then."""
        if key not in self._recorded:
            self._recorded[key] = deque(maxlen=COUNT.integer("n", n))
        self._recorded[key].append(value.detach() if isinstance(value, Tensor) else value)

    def _register(self, replay: Stored) -> None:
        self._replays.append(replay)
        self._reserved_bytes += replay._nbytes

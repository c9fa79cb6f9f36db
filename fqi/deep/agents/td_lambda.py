"""Evaluation of a fixed expert from a buffer of its games (Bengio, Pineau and Precup, 2020).

    G_t = r_t + γ ((1 - λ) V_target(s_{t+1}) + λ G_{t+1}),   loss = mean d²,   d = V - G

G stays frozen from one refresh of the target network to the next. A step of the run is an update.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, switch
from fqi.deep.agent import Context
from fqi.deep.agents.gains import Gains, check_size
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.evaluation import value_errors
from fqi.deep.experts import EPSILON, Expert, expert_file, is_recording
from fqi.deep.settings import Settings, as_input, unread
from fqi.deep.step import Array
from fqi.fields import BATCH_SIZES, STEPS, one_of, setting

_PLAYED = "an expert that is not a file of trajectories", lambda it: not is_recording(it.expert)
_CHECKPOINT = "a checkpoint as --expert", lambda it: it.expert and not is_recording(it.expert)
_SGD = "--optimizer sgd", lambda it: it.optimizer == "sgd"


@dataclass(frozen=True, kw_only=True)
class TDLambdaSettings(Settings):
    """The defaults are those for images."""

    steps: int = setting(500_000, "updates", COUNT.integer)
    num_envs: int = unread("num_envs")
    stop_return: float | None = unread("stop_return")
    eval_period_steps: int = unread("eval_period_steps")
    eval_episodes: int = unread("eval_episodes")
    eval_epsilon: float = unread("eval_epsilon")

    expert: Any = as_input(
        setting(None, "a checkpoint or trajectories; by default an MDP's optimal policy"),
        resolve=expert_file,
    )
    trust: bool = setting(
        False, "run the Python files that the expert names", switch, only_with=_CHECKPOINT
    )
    expert_epsilon: float = setting(
        EPSILON, "the expert's share of random actions", FRACTION.number, only_with=_PLAYED
    )
    buffer_size: int = setting(
        500_000, "steps to play, and then the rest of the game", COUNT.integer, only_with=_PLAYED
    )

    td_lambda: float = setting(0.9, "λ: 0 is one-step TD, and 1 Monte Carlo", FRACTION.number)
    target_period_updates: int = setting(10_000, "updates per refresh of targets", COUNT.integer)
    loss: str = setting("square_or_abs", "square_or_abs or mse", one_of("square_or_abs", "mse"))
    optimizer: str = setting("adam", "adam, rmsprop or sgd", one_of("adam", "rmsprop", "sgd"))
    lr: float = setting(2.5e-4, "the learning rate", POSITIVE.number)
    momentum: float = setting(0.9, "SGD's momentum", FRACTION.number, only_with=_SGD)
    weight_decay: float = setting(1e-4, "times a weight, joins its gradient", NON_NEGATIVE.number)
    batch_size: int = setting(32, "steps in an update", BATCH_SIZES.integer)
    probe_period_updates: int = setting(
        1000, "updates per measurement of the gain; 0 measures nothing", STEPS.integer
    )


class TDLambda:
    Settings = TDLambdaSettings
    defaults: ClassVar[dict[str, Any]] = {
        "checkpoint_period_steps": 10_000,
        "kept_checkpoints": 50,
    }
    small_defaults: ClassVar[dict[str, Any]] = {
        "steps": 20_000,
        "buffer_size": 20_000,
        "target_period_updates": 100,
        "loss": "mse",  # these rewards are not clipped, and only this loss aims at their mean
        "lr": 1e-3,
        "probe_period_updates": 250,
    }

    def __init__(self, ctx: Context) -> None:
        settings: TDLambdaSettings = ctx.settings
        self._ctx, self.settings = ctx, settings
        body, width = ctx.body()
        # Without a bias here, V on a body of one-hot states is a table.
        self.network = nn.Sequential(body, nn.Linear(width, 1, bias=False)).to(ctx.device)
        self._target = copy.deepcopy(self.network).requires_grad_(False)
        self._optimizer = make_optimizer(
            settings.optimizer,
            self.network.parameters(),
            settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
        )
        self._parts: Parts = {
            "network": self.network,
            "target": self._target,
            "optimizer": self._optimizer,
        }
        self.loss = getattr(losses, settings.loss)
        self._gains: Gains  # and the buffer and its targets, once it runs
        if not ctx.env_steps:  # a new run's faults show now, but a checkpoint loads with no expert
            check_size(settings)
            self._exact = self._expert.exact_values()
            ctx.reserve(self._expert.buffer_bytes(settings.buffer_size))

    def own_loop(self) -> Iterator[None]:
        """Fill the buffer with the expert's games, and then only learn from it."""
        ctx, settings = self._ctx, self.settings
        self._buffer = self._expert.fill(settings.buffer_size)
        values = self._freeze_targets()
        if ctx.env_steps:  # it resumes, so the network differs from its target
            self._exact = self._expert.exact_values()
            values, _ = self._buffer.values(self.values)
        else:
            ctx.count(0, self._buffer.game_scores)
        self._gains = Gains(ctx, self._buffer, self.values, self.loss, values)
        while True:
            self._update()
            yield

    def _update(self) -> None:
        ctx, settings = self._ctx, self.settings
        ctx.count(1)
        batch = ctx.rng.integers(len(self._buffer), size=settings.batch_size)
        with self._gains.watching(batch, self._targets):
            values = self.network(ctx.tensor(self._buffer.games.observations(batch)))[:, 0]
            self._gains.note_drift(batch, values.numpy(force=True))
            loss = self.loss(values, ctx.tensor(self._targets["lambda"][batch])).mean()
            descend(self._optimizer, loss)
        ctx.record("loss_total", loss)
        ctx.record("values", values.mean())
        if ctx.env_steps % settings.target_period_updates == 0 and ctx.env_steps < settings.steps:
            self._target.load_state_dict(self.network.state_dict())
            self._freeze_targets()

    def _freeze_targets(self) -> Array:
        """Compute the three kinds of return anew, and give the target network's values."""
        values, following = self._buffer.values(partial(self._values, self._target))
        if not np.isfinite(following).all():
            raise FloatingPointError("a value is not finite")
        lambdas = {"td": 0, "lambda": self.settings.td_lambda, "mc": 1}
        self._targets = {name: self._buffer.returns(following, x) for name, x in lambdas.items()}
        return values

    @torch.no_grad()
    def _values(self, network: nn.Module, observations: Array) -> Array:
        values: Tensor = network.eval()(self._ctx.tensor(observations))[:, 0]
        network.train()
        return values.numpy(force=True)

    def own_scores(self, evaluate: bool) -> dict[str, float]:
        mdp, states = self._ctx.mdp, self._buffer.states
        if mdp is None or states is None or self._exact is None:
            return {}
        return value_errors(self.values, mdp, self._exact, states)

    def own_files(self, folder: Path) -> None:
        if hasattr(self, "_gains"):
            self._gains.save(folder)

    def values(self, observations: Array) -> Array:
        """V, (B,)."""
        return self._values(self.network, observations)

    def act(self, observations: Array, *, greedy: bool = False) -> Array:
        raise ValueError("td-lambda learns values and has no policy; play its expert")

    def gains(self) -> dict[str, Array]:
        """What the probes have measured: the arrays of gains.npz. A loaded agent has none."""
        return self._gains.arrays() if hasattr(self, "_gains") else {}

    def get_state(self) -> dict[str, Any]:
        return states_of(self._parts)

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)

    @cached_property
    def _expert(self) -> Expert:
        ctx, settings = self._ctx, self.settings
        file = ctx.plan.inputs.get("expert")
        return Expert(file, ctx.plan, epsilon=settings.expert_epsilon, trust=settings.trust)

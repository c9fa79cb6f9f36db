"""Evaluation of a fixed expert from a buffer of its games (Bengio, Pineau and Precup, 2020).

    G_t = r_t + γ ((1 - λ) V_target(s_{t+1}) + λ G_{t+1}),   loss = mean d²,   d = V - G

G stays frozen from one refresh of the target network to the next. A step of the run is an update.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.deep.agent import Context
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.agents.td_lambda_settings import TDLambdaSettings
from fqi.deep.hooks import Advance, Hooks
from fqi.deep.probes.experts import Expert
from fqi.deep.probes.gains import Gains, check_size
from fqi.deep.runner.scoring import value_errors
from fqi.deep.runner.tracking import Tracker
from fqi.deep.step import Array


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
        self._ctx, settings = ctx, ctx.settings
        self._settings: TDLambdaSettings = settings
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
        self._loss = getattr(losses, settings.loss)
        self._gains: Gains  # and the buffer and its targets, once it runs
        if not ctx.env_steps:  # a new run's faults show now, but a checkpoint loads with no expert
            check_size(settings)
            self._exact = self._expert.exact_values()
            ctx._reserved_bytes += self._expert.buffer_bytes(settings.buffer_size)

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
        ctx, settings = self._ctx, self._settings
        file = ctx._inputs.get("expert")
        return Expert(file, ctx._plan, epsilon=settings.expert_epsilon, trust=settings.trust)

    @contextmanager
    def _drive(self, tracker: Tracker) -> Iterator[Advance]:
        ctx, settings = self._ctx, self._settings
        self._buffer = self._expert.fill(settings.buffer_size)
        values = self._freeze_targets()
        if ctx.env_steps:
            self._exact, values = self._expert.exact_values(), self._buffer.values(self.values)[0]
        else:
            tracker.add_games(self._buffer.game_scores)
        self._gains = Gains(ctx, self._buffer, self.values, self._loss, values)
        yield self._update

    def _score(self, evaluate: bool) -> dict[str, float]:
        mdp, states = self._ctx.mdp, self._buffer.states
        if mdp is None or states is None or self._exact is None:
            return {}
        return value_errors(self.values, mdp, self._exact, states)

    def _save(self, folder: Path) -> None:
        self._gains.save(folder)

    _hooks = Hooks(drive=_drive, score=_score, save=_save)

    def _update(self) -> None:
        ctx, settings = self._ctx, self._settings
        ctx.env_steps += 1
        batch = ctx.rng.integers(len(self._buffer), size=settings.batch_size)
        with self._gains.watching(batch, self._targets):
            values = self.network(ctx.tensor(self._buffer.games.observations(batch)))[:, 0]
            self._gains.note_drift(batch, values.numpy(force=True))
            loss = self._loss(values, ctx.tensor(self._targets["lambda"][batch])).mean()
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
        lambdas = {"td": 0, "lambda": self._settings.td_lambda, "mc": 1}
        self._targets = {name: self._buffer.returns(following, x) for name, x in lambdas.items()}
        return values

    @torch.no_grad()
    def _values(self, network: nn.Module, observations: Array) -> Array:
        values: Tensor = network.eval()(self._ctx.tensor(observations))[:, 0]
        network.train()
        return values.numpy(force=True)

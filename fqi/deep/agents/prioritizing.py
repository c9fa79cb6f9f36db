"""The replay of DQN and SAC, which a switch makes prioritized (Schaul et al., 2016)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fqi.checks import COUNT, FRACTION, switch
from fqi.deep.agent import Context
from fqi.deep.buffers.replay import Batch, Replay
from fqi.deep.settings import Settings
from fqi.fields import setting

PRIORITIZED = "--prioritized", lambda settings: settings.prioritized

_LEAST_PRIORITY = 1e-5


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(Settings):
    prioritized: bool = setting(False, "replay by priority", switch)
    priority_alpha: float = setting(
        0.6, "the exponent of priorities", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta: float = setting(
        0.4, "the first exponent of the weights", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta_steps: int | None = setting(
        None, "steps in which that rises to 1; by default all", COUNT.integer, only_with=PRIORITIZED
    )


def make_replay(ctx: Context) -> Replay:
    settings = ctx.settings
    alpha = settings.priority_alpha if settings.prioritized else None
    return Replay(ctx, settings.buffer_size, n_steps=settings.n_steps, priority_alpha=alpha)


def draw_batch(replay: Replay, ctx: Context, newest: int | None = None) -> Batch:
    settings = ctx.settings
    progress = ctx.env_steps / (settings.priority_beta_steps or settings.steps)
    beta = ramp(settings.priority_beta, 1, progress)
    return replay.sample(settings.batch_size, priority_beta=beta, newest=newest)


def prioritize(replay: Replay, batch: Batch, errors: Tensor) -> None:
    replay.prioritize(batch.slot, np.abs(errors.numpy(force=True)) + _LEAST_PRIORITY)


def ramp(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1, progress)

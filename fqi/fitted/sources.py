"""Data sources: where the target is known.

A source takes the Context and returns the Samples to fit, or None for the exact target on every
pair. With `minibatches`, each gradient step draws `batch_size` of them.
"""

import numpy as np

from fqi import dp
from fqi.checks import unknown_name
from fqi.dp.operators import ADVERSARY_TOLERANCE
from fqi.fitted.context import Context
from fqi.fitted.settings import SAMPLE_COUNTS
from fqi.mdp import Table
from fqi.mdp.samples import Samples

_RECIPES = {"random": ("random",), "expert": ("pi*",), "mixture": ("random", "pi*")}


def exact(ctx: Context) -> None:
    """No samples, so that the only error is the network's."""
    return None


def given(ctx: Context, samples: Samples) -> Samples:
    """A user's own data set."""
    return samples


class Sampled:
    """`num_samples` new samples. The sampling policy stays fixed through an iteration."""

    _policy: Table

    def __call__(self, ctx: Context) -> Samples:
        if ctx.fit_step == 0:
            self._policy = _sampling_policy(ctx, ctx.settings.sampling_policy)
        return ctx.sample(self._policy, ctx.settings.num_samples)


class Replay(Sampled):
    """The newest `buffer_size` samples. Without that limit, a count of each distinct one."""

    minibatches = True
    _buffer = Samples([], [], [], [])

    def __call__(self, ctx: Context) -> Samples:
        grown, size = self._buffer + super().__call__(ctx), ctx.settings.buffer_size
        self._buffer = grown.merged() if size is None else grown[-size:]
        return self._buffer

    def after_projection(self, ctx: Context) -> None:
        loss = (ctx.data_distribution * (ctx.q - ctx.target) ** 2).sum()
        ctx.logger.record_tabular("replay_buffer_len", self._buffer.count.sum())
        ctx.logger.record_tabular("validation_loss_buffer", loss)


class Offline:
    """`steps` samples, drawn once: by the random policy, by the expert, or half by each."""

    def __init__(self, recipe: str = "mixture", steps: int = 10_000) -> None:
        if not isinstance(recipe, str) or recipe not in _RECIPES:
            raise unknown_name("recipe", str(recipe), _RECIPES)
        self._policies, self._steps = _RECIPES[recipe], SAMPLE_COUNTS.integer("steps", steps)
        self._samples = Samples([], [], [], [])

    def __call__(self, ctx: Context) -> Samples:
        if not self._samples:
            for i, name in enumerate(self._policies):
                if count := len(range(i, self._steps, len(self._policies))):
                    self._samples += ctx.sample(_sampling_policy(ctx, name), count).merged()
        return self._samples


def _sampling_policy(ctx: Context, name: str) -> Table:
    """The adversary starts cold, and is paid |Q - Y|^0.5, as in Fu et al. (2019)."""
    if name == "adversarial":
        error = np.abs(ctx.q - ctx.target) ** 0.5
        tol = ADVERSARY_TOLERANCE * ctx.value_scale**0.5
        return ctx.policy(dp.solve_adversary(ctx.mdp, error, ctx.ent_wt, tol=tol).q)
    return ctx.policy({"pi": ctx.q, "pi*": ctx.q_star, "random": np.zeros_like(ctx.q)}[name])

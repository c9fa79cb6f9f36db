"""Data sources: where the target is known, and each sample's return there.

A source takes the Context. It returns the Samples or Trajectories to fit, or None for the exact
target on every pair. With `minibatches`, each gradient step draws `batch_size` of them.
"""

from collections.abc import Sequence

import numpy as np

from fqi import dp
from fqi.checks import read_only, unknown_name
from fqi.dp.operators import ADVERSARY_TOLERANCE
from fqi.fitted.operators import Target
from fqi.fitted.parts import BuiltPart
from fqi.fitted.projectors import Batch
from fqi.fitted.sampling import Trajectories
from fqi.fitted.settings import SAMPLE_COUNTS
from fqi.fitted.state import Context, Data, State
from fqi.learning.returns import n_step_values
from fqi.mdp import Table
from fqi.mdp.samples import UNDEALT, Indices, Numbers, Samples

Experience = Samples | Trajectories | None

_RECIPES = {"random": ("random",), "expert": ("pi*",), "mixture": ("random", "pi*")}


def draw(state: State, source: BuiltPart) -> Experience:
    """The source's answer, checked."""
    state.sampler.begin_draw()
    answer: Experience = source(state)
    state.sampler.end_draw()
    if answer is None:
        return None
    with source.naming_errors():
        if not isinstance(answer, Samples | Trajectories):
            raise ValueError(f"it returned {type(answer).__name__}, not fqi.Samples")
        if isinstance(answer, Samples) and state.settings.n_steps > 1:
            raise ValueError("n_steps above 1 needs fqi.Trajectories, as Samples have no order")
        _samples_of(answer)._check_against(state.plan.mdp)
    return answer


def add_returns(state: State, experience: Experience, targets: Sequence[Target]) -> Data:
    """The rows to fit, with each estimator's target and share of them."""
    mdp = state.plan.mdp
    if experience is None:
        data = state.exact_rows.with_targets(state.target, [target.table for target in targets])
    else:
        samples = _samples_of(experience)
        y = np.array([_returns(state, experience, target) for target in targets])
        counts = _deal(samples, len(targets))
        share = samples.count / samples.count.sum()
        pair = samples.state * mdp.num_actions + samples.action
        frequencies = np.bincount(pair, share, mdp.rewards.size).reshape(mdp.rewards.shape)
        distribution = read_only(np.asarray(frequencies, np.float64))
        population = state.sampler.population
        data = Data(
            samples=samples,
            batch=Batch(samples.state, samples.action, np.average(y, 0, counts), share),
            pair=pair,
            targets=y,
            shares=counts / counts.sum(axis=1, keepdims=True),
            distribution=distribution,
            population=distribution if population is None else population,
        )
    for column in data.batch:
        column.flags.writeable = False  # the kernel trusts these indices
    return data


def draw_minibatches(state: State, estimator: int, steps: int) -> tuple[Numbers, Indices]:
    """Each row's weight, and the rows of each step, (steps, B).

    Rows are drawn by their share of the data, so only the rest of their weight is left to apply.
    """
    share, size = state.data.shares[estimator], state.settings.batch_size
    draws = state.minibatch_rng.choice(len(share), (steps, size), p=share)
    return state.weights.masses[estimator] / np.where(share > 0, share * size, 1), draws


def _returns(state: State, experience: Samples | Trajectories, target: Target) -> Numbers:
    """y for each row. On trajectories it is the n-step return, uncorrected for the behaviour."""
    samples, discount = _samples_of(experience), state.plan.mdp.discount
    tau, pair = state.settings.smooth_target_tau, (samples.state, samples.action)
    next_value = np.append(target.v, 0)[samples.next_state]  # the 0 is for a next_state of -1
    bonus = target.bonus[pair]
    if isinstance(experience, Trajectories):
        next_value = n_step_values(
            samples.reward + bonus,
            next_value,
            ended=experience.ended,
            discount=discount,
            n_steps=state.settings.n_steps,
        )
    rest = tau * bonus + (1 - tau) * target.q[pair]
    y: Numbers = tau * (samples.reward + discount * next_value) + rest
    return y


def _deal(samples: Samples, estimators: int) -> Indices:
    """How many of each row's transitions each estimator learns from, (K, N)."""
    everything = np.tile(samples.count, (estimators, 1))
    if estimators == 1:
        return everything
    counts = everything * (samples._estimator == np.arange(estimators)[:, None])
    # A fixed seed deals a fixed data set the same way in every iteration.
    rest, rng = samples._estimator == UNDEALT, np.random.default_rng(0)
    counts[:, rest] = rng.multinomial(samples.count[rest], [1 / estimators] * estimators).T
    has_enough = counts.any(axis=1).all()
    return counts if has_enough else everything


def _samples_of(experience: Samples | Trajectories) -> Samples:
    return experience.samples if isinstance(experience, Trajectories) else experience


# The built-in sources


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
    if name == "random":
        return ctx.policy(np.zeros_like(ctx.q))
    return ctx.policy(ctx.q_star if name == "pi*" else ctx.q)

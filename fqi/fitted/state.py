"""A run's State, which the loop owns, and the read-only Context that its parts see.

K is the number of estimators, and N of rows: distinct samples, or allowed pairs for exact data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fqi import dp
from fqi.checks import read_only, real_array
from fqi.dp.operators import soft_value
from fqi.fitted.learner import Learner, project_q_star, random_stream
from fqi.fitted.plan import Plan
from fqi.fitted.projectors import Batch, batch_of_tables
from fqi.fitted.sampling import Sampler, Trajectories
from fqi.fitted.settings import Settings
from fqi.logger import Logger
from fqi.mdp import MDP, Table
from fqi.mdp.record import transition_matrix
from fqi.mdp.samples import Indices, Numbers, Samples


@dataclass(frozen=True)
class Data:
    """What a projection is fitted to."""

    samples: Samples | None  # None if the data is exact
    batch: Batch  # of all estimators together, weighted by each row's share of the data
    pair: Indices  # s * A + a, (N,)
    targets: Numbers  # (K, N)
    shares: Numbers  # (K, N), each line summing to 1
    distribution: Table  # μ: each pair's share of the data
    population: Table  # the visitation that the latest samples came from; μ if it is not known

    @classmethod
    def exact(cls, mdp: MDP) -> "Data":
        """A row for each allowed pair, with a target of 0."""
        uniform = read_only(mdp.allowed / mdp.allowed.sum())
        batch, pair = batch_of_tables(np.zeros_like(uniform), uniform), np.flatnonzero(uniform)
        return cls(None, batch, pair, batch.target[None], batch.weight[None], uniform, uniform)

    def with_targets(self, mean_target: Table, targets: list[Table]) -> "Data":
        """The same exact rows, with each estimator's table as their target."""
        y = np.array([target.take(self.pair) for target in targets])
        batch = self.batch._replace(target=mean_target.take(self.pair))
        return replace(self, batch=batch, targets=y, shares=np.broadcast_to(batch.weight, y.shape))

    def tabulated(self, per_row: Numbers) -> Table:
        """The sum over each pair's rows."""
        sums = np.bincount(self.pair, per_row, self.distribution.size)
        return np.asarray(sums.reshape(self.distribution.shape), np.float64)

    def sampled_target(self, target: Table) -> Table:
        """Ŷ: the mean target of a pair's samples, and the exact one where it has none."""
        if self.samples is None:
            return target
        seen = self.distribution > 0
        sums = self.tabulated(self.batch.weight * self.batch.target)
        return np.where(seen, sums / np.where(seen, self.distribution, 1), target)


class Weights(NamedTuple):
    """How much each part of the data counts. Each of these sums to 1."""

    table: Table  # over the pairs
    validation: Table  # the same, for the population behind the samples
    masses: list[Numbers]  # over the rows, for each estimator


class State:
    """All that changes in a run. `find_reference` asks the operator where it aims, if not at Q*."""

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        logger: Logger,
        find_reference: "Callable[[State], Table | None]",
    ) -> None:
        self.plan, self.learner, self.logger = plan, learner, logger
        self._find_reference = find_reference
        self.settings = replace(plan.settings, **plan.resolved)
        self.sampler = Sampler(plan.mdp, len(learner.estimators))
        self.minibatch_rng = random_stream(plan.settings.seed, "minibatches")
        self.best_fit: Table | None = None  # ΠQ*, once something has asked for it

        self.iteration = 0
        self.fit_step = 0  # gradient steps so far in this projection
        self.kept_step: int | None = None
        self.loss = math.nan  # of the latest step, before its update
        self.target = read_only(np.zeros(plan.mdp.rewards.shape))  # exact, whatever the data
        self.exact_rows = Data.exact(plan.mdp)
        self.data = self.exact_rows
        self.weights = Weights(self.data.distribution, self.data.distribution, [])
        self.previous_q = learner.q
        self.previous_weights = self.weights.table

    def begin_iteration(self, iteration: int) -> None:
        self.iteration, self.fit_step = iteration, 0
        self.previous_q, self.previous_weights = self.learner.q, self.weights.table
        self.logger.record_tabular("step", iteration)

    def keep_step(self) -> None:
        for estimator in self.learner.estimators:
            estimator.save()
        self.kept_step = self.fit_step

    def go_back_to_kept_step(self) -> None:
        """If a part has asked for one in this projection."""
        if self.kept_step is None:
            return
        for estimator in self.learner.estimators:
            estimator.restore()
        self.learner.evaluate()
        self.logger.record_tabular("validation_stop_step", self.kept_step)
        self.kept_step = None

    @property
    def q_star(self) -> Table:
        if self.plan.oracle is None:
            raise ValueError("it needs Q*, which is not known in this run")
        return self.plan.oracle.q_star

    @property
    def q_star_proj(self) -> Table:
        if self.best_fit is None:
            self.best_fit = read_only(project_q_star(self.plan, self.q_star))
        return self.best_fit

    @property
    def last_q(self) -> Table:
        """Q for the log and the result: nan throughout once any of it is not finite."""
        q = self.learner.q
        return q if math.isfinite(self.learner.size) else np.full_like(q, np.nan)

    def reference(self) -> Table:
        """What the error columns compare Q with."""
        own = self._find_reference(self)
        return self.q_star if own is None else own

    @cached_property
    def transitions(self) -> Any:
        return transition_matrix(self.plan.mdp)


class Context:
    """What a part gets to see of its run.

    Tables are read-only, (S, A), and 0 at forbidden pairs. What is costly is computed when it is
    first asked for.

    Example:
        ```python
        def prioritized(ctx):
            return abs(ctx.q - ctx.target)
        ```
    """

    __slots__ = ("_rng", "_state")

    def __init__(self, state: State, rng: np.random.Generator) -> None:
        self._state, self._rng = state, rng

    @property
    def mdp(self) -> MDP:
        """The run's MDP, with the features that the network sees."""
        return self._state.plan.mdp

    @property
    def settings(self) -> Settings:
        """The run's settings, with the values that fqi chose in place of None."""
        return self._state.settings

    @property
    def ent_wt(self) -> float:
        """α, the weight of the entropy bonus."""
        return self._state.plan.ent_wt

    @property
    def value_scale(self) -> float:
        """The unit of the network's output."""
        return self._state.plan.value_scale

    @property
    def threads(self) -> int:
        """How many threads the run may use."""
        return self._state.plan.threads

    @property
    def logger(self) -> Logger:
        """The run's logger, for columns of the part's own."""
        return self._state.logger

    @property
    def rng(self) -> np.random.Generator:
        """A generator from the run's seed. Each part has its own."""
        return self._rng

    @property
    def iteration(self) -> int:
        """The iteration, counted from 0."""
        return self._state.iteration

    @property
    def fit_step(self) -> int:
        """The gradient steps so far in this projection."""
        return self._state.fit_step

    @property
    def loss(self) -> float:
        """The training loss of the latest step, before its update."""
        return self._state.loss

    @property
    def q(self) -> Table:
        """The network's current output, clipped to ±max_q."""
        return self._state.learner.q

    @property
    def previous_q(self) -> Table:
        """Q as this iteration found it."""
        return self._state.previous_q

    @property
    def hidden(self) -> Any:
        """The last hidden layer, a row per state. Without one, the features: sparse if one-hot."""
        return self._state.learner.hidden

    @property
    def target(self) -> Table:
        """This iteration's exact target Y, whatever the data."""
        return self._state.target

    @property
    def q_star(self) -> Table:
        """Q* at the run's α."""
        return self._state.q_star

    @property
    def q_star_proj(self) -> Table:
        """ΠQ*: a separate network of the same shape, fitted to Q*."""
        return self._state.q_star_proj

    @property
    def error(self) -> Table:
        """Q - Q*, or Q minus the operator's reference if it has one."""
        return read_only(self.q - self._state.reference())

    @property
    def samples(self) -> Samples | None:
        """The data being fitted, or None if it is exact."""
        return self._state.data.samples

    @property
    def batch(self) -> Batch:
        """The `state`, `action`, `target` and `weight` (its share of the data) of each row."""
        return self._state.data.batch

    @property
    def batch_error(self) -> Numbers:
        """Q(s,a) - y for each row of the batch."""
        data = self._state.data
        return self.q.take(data.pair) - data.batch.target

    @property
    def data_distribution(self) -> Table:
        """μ, each pair's share of the data."""
        return self._state.data.distribution

    @property
    def weights(self) -> Table:
        """The projection's current weights over the pairs; at first, uniform."""
        return self._state.weights.table

    @property
    def previous_weights(self) -> Table:
        """The weights at the end of the previous projection."""
        return self._state.previous_weights

    @property
    def validation_weights(self) -> Table:
        """The current weights, for the population that the samples were drawn from."""
        return self._state.weights.validation

    def policy(self, q: ArrayLike) -> Table:
        """The policy of a table at the run's α: softmax(q / α), which is greedy at α = 0.

        Args:
            q: Any (S, A) table.

        Returns:
            The probability of each action, (S, A).
        """
        return dp.soft_policy(self.mdp, q, self.ent_wt)

    def value(self, q: ArrayLike) -> Numbers:
        """The value of a table at the run's α: α logsumexp(q / α), which is the max at α = 0.

        Args:
            q: Any (S, A) table.

        Returns:
            The value of each state, (S,).
        """
        q = real_array("q", q)
        policy = self.policy(q)  # first, as it checks q
        return soft_value(np.where(self.mdp.allowed, q, -np.inf), policy, self.ent_wt)

    def visitation(self, q: ArrayLike) -> Table:
        """The visitation of a table's policy, at the run's α and visitation_discount.

        Args:
            q: Any (S, A) table.

        Returns:
            The share of an episode's steps that each pair gets, (S, A).
        """
        return dp.visitation(self.mdp, self.policy(q), self.settings.visitation_discount)

    def expect(self, v: ArrayLike) -> Table:
        """Σ P(s'|s,a) v(s'), in which the episode's end counts as 0.

        Args:
            v: A number for each state, (S,).

        Returns:
            The expectation after each pair, (S, A).
        """
        expected: Table = self._state.transitions @ real_array("v", v, (self.mdp.num_states,))
        return expected.reshape(self.mdp.rewards.shape)

    def sample(self, policy: ArrayLike, count: int) -> Samples:
        """Steps that are picked at random from whole episodes.

        Args:
            policy: The probability of each action, (S, A).
            count: How many steps to keep.

        Returns:
            The steps, in no order.
        """
        return self._state.sampler.sample(policy, count, self._rng)

    def roll_out(self, policy: ArrayLike, count: int) -> Trajectories:
        """Whole episodes, step by step.

        Args:
            policy: The probability of each action, (S, A).
            count: The fewest steps. The last episode is played to its end.

        Returns:
            The steps in order, with their ends and the policy's probabilities.
        """
        return self._state.sampler.roll_out(policy, count, self._rng)

    def keep_parameters(self) -> None:
        """Have this projection end at the current step's parameters, however long it goes on."""
        self._state.keep_step()

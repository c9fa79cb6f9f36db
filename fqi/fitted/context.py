"""What a part of the loop gets to see."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fqi import dp
from fqi.checks import read_only, real_array
from fqi.dp.operators import soft_value
from fqi.fitted.best_fit import project_q_star
from fqi.fitted.learner import Learner
from fqi.fitted.plan import Plan
from fqi.fitted.projectors import batch_of_tables
from fqi.fitted.randomness import random_stream
from fqi.fitted.rollouts import Sampler
from fqi.fitted.slot import Slot
from fqi.logger import Logger
from fqi.mdp import Table
from fqi.mdp.record import transition_matrix
from fqi.mdp.samples import Numbers, Samples


class Context:
    """The state of a run. Tables are read-only, (S, A), and 0 at forbidden pairs.

    What is costly is computed when it is first asked for. docs/plugins.md describes each member.
    """

    def __init__(self, plan: Plan, learner: Learner, operator: Slot, logger: Logger) -> None:
        self._plan, self._learner, self._operator = plan, learner, operator
        self._sampler = Sampler(plan.mdp, len(learner.estimators))
        self._kept_step: int | None = None
        self.mdp = plan.mdp
        self.settings = dataclasses.replace(plan.settings, **plan.resolved)
        self.ent_wt = plan.ent_wt
        self.value_scale = plan.value_scale
        self.q_star = read_only(plan.oracle.q_star)
        self.logger = logger
        self.rng = random_stream(plan.settings.seed, "wscheme")  # each slot swaps its own in
        self.iteration = 0
        self.fit_step = 0  # gradient steps so far in this projection
        self.loss = math.nan  # of the latest step, before its update
        self.previous_q = learner.q  # as this iteration found it
        self.target = read_only(np.zeros_like(self.q_star))  # exact, whatever the data

        uniform = read_only(plan.mdp.allowed / plan.mdp.allowed.sum())
        self.samples: Samples | None = None
        self.batch = batch_of_tables(self.target, uniform)
        self.data_distribution = uniform
        self.weights = self.validation_weights = self.previous_weights = uniform

    @property
    def q(self) -> Table:
        """The network's current output, clipped to ±max_q."""
        return self._learner.q

    @property
    def hidden(self) -> Any:
        """The last hidden layer, a row per state. Without one, the features: sparse if one-hot."""
        return self._learner.hidden

    @property
    def error(self) -> Table:
        """Q - Q*, or Q minus the operator's reference if it has one."""
        return read_only(self.q - self._reference())

    @property
    def batch_error(self) -> Numbers:
        """Q(s,a) - y for each row of the batch."""
        return self.q[self.batch.state, self.batch.action] - self.batch.target

    @cached_property
    def q_star_proj(self) -> Table:
        """ΠQ*: a separate network of the same shape, fitted to Q*."""
        return read_only(project_q_star(self._plan, random_stream(self.settings.seed, "best_fit")))

    def policy(self, q: ArrayLike) -> Table:
        """softmax(q / α) over the allowed actions; greedy at α = 0."""
        return dp.soft_policy(self.mdp, q, self.ent_wt)

    def value(self, q: ArrayLike) -> Numbers:
        """α logsumexp(q / α) over the allowed actions, (S,); the max at α = 0."""
        q = real_array("q", q)
        policy = self.policy(q)  # first, as it checks q
        return soft_value(np.where(self.mdp.allowed, q, -np.inf), policy, self.ent_wt)

    def expect(self, v: ArrayLike) -> Table:
        """Σ P(s'|s,a) v(s') for an (S,) array. The episode's end counts as 0."""
        expected: Table = self._transitions @ real_array("v", v, (self.mdp.num_states,))
        return expected.reshape(self.q_star.shape)

    def visitation(self, q: ArrayLike) -> Table:
        """The visitation of the policy of `q`, at the run's ent_wt and visitation_discount."""
        return dp.visitation(self.mdp, self.policy(q), self.settings.visitation_discount)

    def sample(self, policy: ArrayLike, count: int) -> Samples:
        """`count` steps, picked at random from whole episodes of an (S, A) policy."""
        return self._sampler.sample(policy, count, self.rng)

    def keep_parameters(self) -> None:
        """Have this projection end at the current step's parameters, however long it goes on."""
        for estimator in self._learner.estimators:
            estimator.save()
        self._kept_step = self.fit_step

    def _reference(self) -> Table:
        """What the error columns compare Q with."""
        reference = self._operator.hook("reference", self)
        if reference is None:
            return self.q_star
        with self._operator.blamed():
            table = real_array("its reference", reference, self.q_star.shape)
        return np.where(self.mdp.allowed, table, 0)

    @cached_property
    def _transitions(self) -> Any:
        return transition_matrix(self.mdp)

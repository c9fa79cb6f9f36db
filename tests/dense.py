"""An independent oracle: the same mathematics on dense arrays, in plain NumPy."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

import fqi


@dataclass
class Dense:
    P: np.ndarray  # (S, A, S); what a row lacks of 1 ends the episode
    R: np.ndarray
    initial: np.ndarray
    discount: float = 0.9
    horizon: int = 12

    @property
    def allowed(self):
        return np.isfinite(self.R)

    def mdp(self, **options):
        ending = np.maximum(0, 1 - self.P.sum(axis=2, keepdims=True))
        full = np.concatenate([np.where(ending > 1e-13, ending, 0), self.P], axis=2)
        s, a, shifted = np.nonzero(full)
        stated = {"initial": self.initial, "discount": self.discount, "horizon": self.horizon}
        return fqi.MDP(s, a, shifted - 1, full[s, a, shifted], self.R, **stated, **options)

    def values(self, q, ent_wt):
        q = np.where(self.allowed, q, -np.inf)
        return ent_wt * logsumexp(q / ent_wt, axis=1) if ent_wt else q.max(axis=1)

    def backup(self, q, ent_wt, reward=None):
        reward = self.R if reward is None else np.where(self.allowed, reward, -np.inf)
        return reward + self.discount * self.P @ self.values(q, ent_wt)

    def policy(self, q, ent_wt):
        q = np.where(self.allowed, q, -np.inf)
        if ent_wt:
            return softmax(q / ent_wt, axis=1)
        best = q.max(axis=1, keepdims=True)
        ties = q >= best - 1e-12 * np.abs(best)
        return ties / ties.sum(axis=1, keepdims=True)

    def visitation(self, policy, discount=1.0):
        chain = np.einsum("sa,sat->st", policy, self.P)
        steps = [self.initial @ np.linalg.matrix_power(chain, t) for t in range(self.horizon)]
        states = np.average(steps, axis=0, weights=discount ** np.arange(self.horizon))
        return states[:, None] * policy

    def expected_return(self, policy):
        """By backward induction, where fqi goes forward through the visitation."""
        v = np.zeros(len(self.R))
        for _ in range(self.horizon):
            v = (policy * (np.where(self.allowed, self.R, 0) + self.P @ v)).sum(axis=1)
        return self.initial @ v

    def adversary(self, error, ent_wt, q, visitation_discount=1.0):
        for _ in range(self.horizon):
            q, before = self.backup(q, ent_wt, reward=error), q
            if np.abs(q[self.allowed] - before[self.allowed]).max() < 1e-5:
                break
        return self.visitation(self.policy(q, ent_wt), visitation_discount), q

    def q_star(self, ent_wt):
        """By policy iteration, with a linear solve for each policy."""
        q = self.R
        for _ in range(60):
            q = self.q_of(self.policy(q, ent_wt), ent_wt)
        return q

    def q_of(self, policy, ent_wt=0):
        bonus = -ent_wt * np.log(np.where(policy > 0, policy, 1))
        paid = (policy * (np.where(self.allowed, self.R, 0) + bonus)).sum(axis=1)
        chain = np.einsum("sa,sat->st", policy, self.P)
        v = np.linalg.solve(np.eye(len(chain)) - self.discount * chain, paid)
        return self.R + self.discount * self.P @ v


def random_problem(seed, num_states=11, num_actions=3, *, diagonals=0, ends=False, forbids=False):
    """Successors lie on that many diagonals, or anywhere if it is 0."""
    rng = np.random.default_rng(seed)
    s, _, s_next = np.indices((num_states, num_actions, num_states))
    if diagonals:
        offsets = [0, *rng.integers(-num_states, num_states, diagonals - 1)]
        support = np.isin(s_next - s, offsets)
    else:
        support = (rng.random(s.shape) < 3 / num_states) | (s_next == (s + 1) % num_states)
    P = support * rng.uniform(0.1, 1, s.shape)
    P /= P.sum(axis=2, keepdims=True)
    if ends:
        P *= rng.choice([0, 0.5, 1, 1], (num_states, num_actions, 1))
    R = rng.normal(size=(num_states, num_actions))
    if forbids:
        spared = rng.integers(num_actions, size=(num_states, 1)) == np.arange(num_actions)
        R[(rng.random(R.shape) < 0.4) & ~spared] = -np.inf
    return Dense(P, R, rng.dirichlet(np.ones(num_states)))


def problems(ends=None):
    return st.builds(
        random_problem,
        st.integers(0, 2**32),
        st.integers(1, 41),
        st.integers(1, 6),
        diagonals=st.one_of(st.just(0), st.integers(1, 10)),
        ends=st.booleans() if ends is None else st.just(ends),
        forbids=st.booleans(),
    )


ent_wts = st.sampled_from([0.0, 1e-3, 0.1, 2.0])


def random_table(problem, seed=0):
    return 3 * np.random.default_rng(seed).normal(size=problem.R.shape)

"""Q in 60-digit decimals, for checking a bound that is close to float64's own rounding."""

from decimal import Decimal, localcontext

import numpy as np

_decimals = np.vectorize(Decimal, otypes=[object])


def true_error(mdp, solution, ent_wt=0.0, policy=None):
    """max|q - Q*|, or against the Q of `policy`, for the very floats that the MDP holds."""
    with localcontext(prec=60):
        rows, size = mdp._transitions, mdp.num_states
        P = np.zeros((mdp.rewards.size, size))
        P[np.repeat(np.arange(len(P)), np.diff(rows.row_start)), rows.successor] = rows.prob
        P = Decimal(mdp.discount) * _decimals(P.reshape(size, -1, size))
        R, found = _decimals(mdp.rewards), _decimals(solution.q)
        q, alpha = found, Decimal(ent_wt)
        for _ in range(100):
            shares = _greedy(q, alpha) if policy is None else _decimals(policy)
            shares = shares / shares.sum(axis=1, keepdims=True)
            paid = [
                sum(p * (r - alpha * p.ln()) for p, r in zip(*row, strict=True) if p)
                for row in zip(shares, R, strict=True)
            ]
            chain = (shares[:, :, None] * P).sum(axis=1)
            q, before = R + P @ _solve(_decimals(np.eye(size)) - chain, paid), q
            if max(abs(q[mdp.allowed] - before[mdp.allowed])) < 1e-30:
                return max(abs(q[mdp.allowed] - found[mdp.allowed]))
    raise AssertionError("policy iteration did not end")


def _greedy(q, alpha):
    gap = q - q.max(axis=1, keepdims=True)
    return np.exp(gap / alpha) if alpha else _decimals((gap == 0).astype(float))


def _solve(matrix, b):
    """Gauss-Jordan. The matrix is diagonally dominant, so it needs no pivoting."""
    system = np.column_stack([matrix, b])
    for i in range(len(b)):
        pivot = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1]

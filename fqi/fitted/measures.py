"""The columns that are logged on request. A diagnostic returns its columns by name."""

import numpy as np

from fqi import dp
from fqi.fitted.context import Context

_RANK_SHARE = 0.99


def effective_rank(ctx: Context) -> dict[str, float]:
    """How many of the last hidden layer's singular values make 99% of their sum.

    This is the srank of Kumar, Agarwal, Ghosh and Levine (2021), over the reachable states.
    """
    reachable = ctx.mdp.reachable
    if isinstance(ctx.hidden, np.ndarray):
        values = np.linalg.svd(ctx.hidden[reachable], compute_uv=False)
    else:  # one-hot
        values = np.ones(reachable.sum())
    sums = np.append(0, values.cumsum())
    return {"effective_rank": int(np.searchsorted(sums, _RANK_SHARE * sums[-1]))}


def policy_churn(ctx: Context) -> dict[str, float]:
    """The share of states whose greedy action changed in this iteration (Schaul et al., 2022)."""
    before, after = (dp.soft_policy(ctx.mdp, q).argmax(axis=1) for q in (ctx.previous_q, ctx.q))
    return {"policy_churn": (before != after)[ctx.mdp.reachable].mean()}

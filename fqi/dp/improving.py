"""Policy iteration (Howard, 1960), and the bounds that it can prove.

Each round finds a policy's values by a linear solve. Gauss-Seidel sweeps carry the improvements
outwards from where they arise, so that news crosses many states in one round. An action is replaced
only by a clearly better one. At γ = 1 a policy that ends therefore leads to another that ends,
unless a loop pays for ever.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fqi import _core
from fqi.dp.bounds import TIE, UNDERFLOW
from fqi.dp.chains import Chain, IllConditionedError
from fqi.dp.choices import WIDE_ROUNDOFF, Advantage, Choices, Doubles, Indices, Mask, Wide
from fqi.dp.loops import EndlessError, closed_classes
from fqi.dp.progress import Progress

INPUT_ROUNDING = (
    64 * 2.0**-53
)  # how far from 0 a sum of a user's numbers may be, that is meant as 0

_NEGLIGIBLE = 1e-25  # of the largest value
_MOST_SWEEPS = 64  # of a round
_SLACK = 1e-3  # of the values' own rounding
_AMPLE = 16  # times the largest excess

Margin = Callable[[Choices, Wide, Advantage], Doubles]


class Evaluated(NamedTuple):
    chosen: Indices  # (N,): each state's pair
    v: Wide
    last_step: Wide  # of V's refinement, which estimates its error


def rounding_of(v: Wide) -> Doubles:
    """How far from exact each value may be, even after the best of solves."""
    size: Doubles = np.abs(v).astype(np.float64)
    return 16 * WIDE_ROUNDOFF * size + _NEGLIGIBLE * float(size.max()) + UNDERFLOW


def tie_margin(choices: Choices, v: Wide, advantage: Advantage) -> Doubles:
    """How large each pair's advantage must be, to be more than rounding."""
    in_terms = INPUT_ROUNDING * advantage.size + advantage.noise
    return in_terms + rounding_of(v)[choices.owner] * choices.leaving


def evaluate(choices: Choices, chosen: Indices) -> Evaluated:
    followed = choices.select(chosen)
    return Evaluated(chosen, *Chain(followed, np.ones(chosen.size)).values(followed.reward))


def best_of(choices: Choices, policies: list[Indices]) -> Evaluated:
    """Follow, in each state, the policy that is best there. That is no worse than any of them."""
    best = None
    for n, policy in enumerate(policies):
        if any(np.array_equal(policy, earlier) for earlier in policies[:n]):
            continue
        with suppress(IllConditionedError):
            other = evaluate(choices, policy)
            best = other if best is None else _combine(choices, best, other)
    if best is None:
        raise IllConditionedError
    return best


def _combine(choices: Choices, one: Evaluated, other: Evaluated) -> Evaluated:
    lead, margin = other.v - one.v, TIE * np.abs(one.v).max()
    if (lead <= margin).all():
        return one
    if (lead >= -margin).all():
        return other
    chosen = np.where(lead > margin, other.chosen, one.chosen)
    return evaluate(choices, chosen) if ends(choices, chosen) else one


def ends(choices: Choices, chosen: Indices) -> bool:
    """Whether a policy ends from every state, as a discounted one always does."""
    return choices.discount < 1 or not closed_classes(choices.select(chosen))[1].any()


def iterate(
    choices: Choices, start: Evaluated, progress: Progress, margin: Margin = tie_margin
) -> Evaluated:
    """Improve a policy for as long as rounding and the iterations allow."""
    current = start
    while progress.left > 1:
        advantage = choices.advantage(current.v)
        gain = advantage.value - margin(choices, current.v, advantage)
        gain[current.chosen] = 0
        _refuse_paying_self_loop(choices, gain)
        if not (gain > 0).any():
            break
        chosen = _sweep(choices, current, gain.astype(np.float64), progress)
        if choices.discount == 1:
            _refuse_paying_loop(choices.select(chosen))
        try:
            before, current = current, evaluate(choices, chosen)
        except IllConditionedError:
            break
        rise = current.v - before.v
        progress.count(1, "change", float(rise.max()))
        doubt = np.abs(before.last_step) + np.abs(current.last_step)
        if (rise <= 2 * doubt + 4 * WIDE_ROUNDOFF * np.abs(current.v)).all():
            break
    return current


def _sweep(choices: Choices, current: Evaluated, gain: Doubles, progress: Progress) -> Indices:
    """A better policy. The sweeps work on x, which is how much each value is known to rise."""
    order = _outwards(choices, choices.largest(gain) > 0, current.v)
    orders = order, order[::-1].copy()
    chosen, x = current.chosen.copy(), np.zeros(choices.num_states)
    for n in range(min(_MOST_SWEEPS, progress.left - 1)):
        switches = _core.choices.improve(
            *choices.rows,
            choices.first_pair,
            gain,
            choices.leaving,
            orders[n % 2],
            x,
            chosen,
            discount=choices.discount,
        )
        progress.count(1, "change", float(x.max()))
        if not switches and n % 2 == 0:
            break
    return chosen


def _outwards(choices: Choices, sources: Mask, v: Wide) -> Indices:
    """The sources, best first, and then the states that can reach them, nearest first."""
    from scipy.sparse import csgraph, csr_array

    root, backwards = choices.num_states, choices.graph.T.tocsr()
    first = np.flatnonzero(sources)
    first = first[np.argsort(-v[first].astype(np.float64), kind="stable")]
    edges = np.concatenate([backwards.indices, first]).astype(np.int32)
    first_edge = np.append(backwards.indptr, edges.size).astype(np.int32)
    graph = csr_array((np.ones(edges.size), edges, first_edge), shape=(root + 1, root + 1))
    order: Indices = csgraph.breadth_first_order(graph, root, return_predecessors=False)
    return order[1:].astype(np.int64)


def _refuse_paying_self_loop(choices: Choices, gain: Wide) -> None:
    paying = np.flatnonzero((gain > 0) & (choices.leaving == 0))
    if paying.size:
        raise EndlessError(choices.owner[paying[0]], EndlessError.PAYS)


def _refuse_paying_loop(policy: Choices) -> None:
    _, closed = closed_classes(policy)
    if closed.any():
        raise EndlessError(
            int(np.where(closed, policy.reward, -np.inf).argmax()), EndlessError.PAYS
        )


def least_slack(size: float, largest_excess: float) -> float:
    """What to add to each step, so that a bound can be checked in spite of rounding."""
    return _SLACK * WIDE_ROUNDOFF * (size + max(largest_excess, 0)) + UNDERFLOW


def flat_ceiling(excess: Choices) -> float:
    """The least constant W ≥ 0 with r + γPW ≤ W at every pair, which discounting ensures."""
    paying = excess.reward > 0
    leak = excess.leak[paying] - excess.leak_error
    if (leak <= 0).any():
        return math.inf
    return float((excess.reward[paying] / leak).max(initial=0)) * (1 + 1e-15)


def ceiling(
    excess: Choices, chosen: Indices, *, size: float, enough: float, progress: Progress
) -> Wide:
    """A W with r + γPW ≤ W at every pair, so that no policy that ends earns more. It may be inf.

    The rewards are what is left of an MDP's, once values of this `size` are taken out. W is the
    value of the `chosen` pairs, or of better ones, with some slack added to each step. It counts
    only if it passes the check above.
    """

    def holds(w: Wide) -> bool:
        advantage = excess.advantage(w)
        return bool((advantage.value + advantage.noise <= 0).all())

    leaving = excess.leaving
    largest = float((excess.reward[leaving > 0] / leaving[leaving > 0]).max())
    slack = least_slack(size, largest) * leaving
    padded = excess.paying(excess.reward + slack)
    with suppress(IllConditionedError, EndlessError):
        chain = Chain(excess.select(chosen), np.ones(chosen.size))
        # Ample slack spares the search, if tied actions take about as many steps.
        w, _ = chain.values((padded.reward + _AMPLE * max(largest, 0) * leaving)[chosen])
        if w.max() <= enough and holds(w):
            return w
        start = Evaluated(chosen, *chain.values(padded.reward[chosen]))
        w = iterate(padded, start, progress, lambda _, __, gain: slack / 2 - gain.noise).v
        if holds(w):
            return w
    return np.full(excess.num_states, np.inf, dtype=np.longdouble)

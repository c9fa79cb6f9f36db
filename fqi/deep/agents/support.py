"""The range of C51's atoms, which must hold the returns: a target beyond it would be clipped.

On an MDP it is known from the rewards and the discount. Elsewhere it grows with the returns seen.
"""

import numpy as np
import torch
from torch import Tensor

from fqi.deep.agent import Context
from fqi.deep.step import Flags, Step
from fqi.mdp import MDP
from fqi.mdp.transitions import END

_ATARI_RANGE = -10.0, 10.0  # for clipped rewards
_MARGIN = 0.1  # of the range's width, at each end
_LEAST_RANGE = -1e-20, 1e-20  # until a reward is seen, as that may be of any size
_LONGEST_EPISODE = 1000  # steps, after which an episode counts as cut off


class Support:
    """Evenly spaced `atoms`, which `observe` moves in place. An end that a setting gives stays."""

    def __init__(self, ctx: Context) -> None:
        settings = ctx.settings
        self._v_min, self._v_max, self._discount = settings.v_min, settings.v_max, ctx.discount
        self._rewards: list[list[float]] = [[] for _ in range(settings.num_envs)]
        self._grows = False
        if ctx._problem.stack:
            low, high = _ATARI_RANGE
        elif ctx.mdp:
            low, high = _with_margins(*possible_returns(ctx.mdp))
        else:
            self._grows = None in (self._v_min, self._v_max)
            given = [end for end in (self._v_min, self._v_max) if end is not None]
            low, high = _with_margins(min([0, *given]), max([0, *given]))
        self.atoms = self._spread(low, high, settings.atoms).to(ctx.device)

    def observe(self, step: Step) -> None:
        if not self._grows:
            return
        for env, rewards in enumerate(self._rewards):
            rewards.append(float(step.reward[env]))
            if step.terminated[env] or step.truncated[env] or len(rewards) == _LONGEST_EPISODE:
                self._hold(*seen_returns(rewards, self._discount, cut=not step.terminated[env]))
                rewards.clear()

    def _hold(self, least: float, most: float) -> None:
        """Moving the ends moves every Q in one increasing way, so the policy stays as it is."""
        low, high = self.atoms[[0, -1]].tolist()
        if low <= least and most <= high:
            return
        lower, higher = _with_margins(min(least, low), max(most, high))
        if least < low:
            low = lower
        if most > high:
            high = higher
        self.atoms.copy_(self._spread(low, high, len(self.atoms)))

    def _spread(self, low: float, high: float, count: int) -> Tensor:
        low = low if self._v_min is None else self._v_min
        high = high if self._v_max is None else self._v_max
        if low >= high:
            raise ValueError(f"v_min ({low:g}) must be below v_max ({high:g})")
        return torch.linspace(low, high, count)


def possible_returns(mdp: MDP) -> tuple[float, float]:
    """Bounds on 0, and on the return of any action with an optimal policy after it.

    Atoms that spanned a large penalty at every step would be too coarse. So where even the best
    future cannot make up for an action's reward, that action counts only once.
    """
    listed = mdp._listed()
    possible = listed["prob"] > 0
    state, action = listed["state"][possible], listed["action"][possible]
    ends, paid = listed["next_state"][possible] == END, listed["reward"]
    reward = paid[state, action] if paid.ndim == 2 else paid[possible]

    def span(taken: Flags) -> tuple[float, float]:
        """Of a policy that makes only these transitions. One that ends the episode comes once."""
        last, repeated = reward[taken & ends], reward[taken & ~ends]
        if mdp.discount == 1:
            return (
                last.min(initial=0) + mdp.horizon * repeated.min(initial=0),
                last.max(initial=0) + mdp.horizon * repeated.max(initial=0),
            )
        returns = np.concatenate([last, repeated / (1 - mdp.discount)])
        return returns.min(initial=0), returns.max(initial=0)

    allowed = mdp.allowed[state, action]
    _, high = span(allowed)
    assured, _ = span(action == mdp.rewards.argmax(axis=1)[state])
    may_be_optimal = mdp.rewards[state, action] + mdp.discount * high >= assured
    low, _ = span(may_be_optimal)
    after_any_action = reward + mdp.discount * low * ~ends
    return after_any_action[allowed].min(initial=low), high


def seen_returns(rewards: list[float], discount: float, *, cut: bool) -> tuple[float, float]:
    """The least and the most of an episode's returns, from each of its steps on.

    The value goes on past a cut, so there the rewards from that step on are taken to repeat.
    """
    total, remaining, returns = 0.0, 1.0, []
    for reward in reversed(rewards):
        total = reward + discount * total
        remaining *= discount
        returns.append(total / (1 - remaining) if cut and discount < 1 else total)
    return min(returns), max(returns)


def _with_margins(low: float, high: float) -> tuple[float, float]:
    if low == high:
        return _LEAST_RANGE
    margin = _MARGIN * (high - low)
    return low - margin, high + margin

"""Two MDPs on which linear fitted Q-iteration diverges, though Q* = 0 is within its reach.

Each has one action and no rewards, so only the error columns mean anything.
"""

import numpy as np

from fqi.checks import FRACTION
from fqi.mdp import MDP
from fqi.mdp.transitions import END


def baird() -> MDP:
    """Seven states that all lead to the last (Baird, 1995). It diverges under gradient steps.

    With weights w, the first six are worth 2 w_i + w_8, and the last w_7 + 2 w_8.
    """
    features = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
    moves = np.arange(7), np.zeros(7), np.full(7, 6), np.ones(7)
    return MDP(*moves, np.zeros((7, 1)), features=features, discount=0.99)


def tsitsiklis_van_roy(*, epsilon: float = 0.01) -> MDP:
    """States worth w and 2w (Tsitsiklis and Van Roy, 1996). It diverges even under least squares.

    The first leads to the second, which stays, or ends the episode with probability ε. Under
    uniform weights, each iteration multiplies w by γ (6 - 4ε) / 5.
    """
    epsilon = FRACTION.number("epsilon", epsilon)
    moves = [0, 1, 1], [0, 0, 0], [1, 1, END], [1, 1 - epsilon, epsilon]
    return MDP(*moves, np.zeros((2, 1)), features=[[1], [2]], discount=0.99)

"""The MDP record. S is the number of states, A of actions and D of features."""

from fqi.mdp.npz import read_npz
from fqi.mdp.record import DISCOUNTS, HORIZONS, MDP, Table

__all__ = ["DISCOUNTS", "HORIZONS", "MDP", "Table", "read_npz"]

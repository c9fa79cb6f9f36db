"""Emphasizing recent experience (Wang et al., 2020).

Of the K updates after an episode, update k draws from the newest c_k transitions:

    c_k = max(c_min, ⌊N η^(1000 k / K)⌋),   N the capacity

η = x η_0 + (1 - x) η_1, where x is the improvement of the returns over the largest one so far.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from fqi.deep.agents.twin_q_settings import TwinQSettings

_LOOK_BACK, _AVERAGED = 100, 20  # epochs


class Recency:
    """The windows, and the returns to which η adapts."""

    def __init__(self, settings: TwinQSettings) -> None:
        self._settings = settings
        self.eta = settings.ere_eta
        self._scores: list[float] = []  # of this epoch's episodes
        self._returns: list[float] = []  # of the latest epochs
        self._best_improvement = 0.0

    def windows(self, updates: int) -> list[int]:
        size, least = self._settings.buffer_size, self._settings.ere_min_window
        return [max(least, int(size * self.eta ** (1000 * k / updates))) for k in range(updates)]

    def add_score(self, score: float) -> None:
        self._scores.append(score)

    def end_epoch(self) -> None:
        """An epoch in which no episode ended has the return of the one before."""
        latest = [fmean(self._scores)] if self._scores else self._returns[-1:]
        self._scores, self._returns = [], (self._returns + latest)[-_LOOK_BACK:]
        if len(self._returns) == _LOOK_BACK:
            improvement = fmean(self._returns[-_AVERAGED:]) - fmean(self._returns[:_AVERAGED])
            self._best_improvement = max(self._best_improvement, improvement)
            x = improvement / self._best_improvement if improvement > 0 else 0
            self.eta = x * self._settings.ere_eta + (1 - x) * self._settings.ere_eta_stalled

    def get_state(self) -> dict[str, Any]:
        return {
            "eta": self.eta,
            "scores": list(self._scores),
            "returns": list(self._returns),
            "best_improvement": self._best_improvement,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.eta, self._best_improvement = state["eta"], state["best_improvement"]
        self._scores, self._returns = list(state["scores"]), list(state["returns"])

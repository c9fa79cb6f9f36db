"""The networks of a run, as one: Q is their mean. Only operators like double Q ask for several."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from fqi.checks import read_only
from fqi.fitted.parts import Parts
from fqi.fitted.plan import Plan
from fqi.fitted.projectors import Projector, make_projector
from fqi.fitted.randomness import random_stream
from fqi.mdp import Table


class Learner:
    """Outputs are read-only, 0 at forbidden pairs, and kept until `changed` is called."""

    def __init__(self, plan: Plan, estimators: Sequence[Projector]) -> None:
        self.estimators = estimators
        self._allowed, self._max_q = plan.mdp.allowed, plan.max_q

    @cached_property
    def tables(self) -> list[Table]:
        """Each estimator's output, clipped to ±max_q."""
        return [read_only(q.clip(-self._max_q, self._max_q)) for q in self._outputs]

    @cached_property
    def q(self) -> Table:
        return mean_table(self.tables)

    @cached_property
    def size(self) -> float:
        """max|Q| before clipping, which is not finite if any of Q is not."""
        return float(np.abs(self._outputs).max())

    @cached_property
    def hidden(self) -> Any:
        """Of the first estimator."""
        hidden = self.estimators[0].hidden()
        return read_only(hidden) if isinstance(hidden, np.ndarray) else hidden

    def changed(self) -> None:
        for name in ("tables", "q", "size", "hidden", "_outputs"):
            vars(self).pop(name, None)

    @cached_property
    def _outputs(self) -> list[Table]:
        return [np.where(self._allowed, estimator.q(), 0) for estimator in self.estimators]


def mean_table(tables: Sequence[Table]) -> Table:
    """The mean over estimators, read-only."""
    return read_only(tables[0] if len(tables) == 1 else np.mean(tables, axis=0))


@contextmanager
def make_learner(plan: Plan, parts: Parts) -> Iterator[Learner]:
    """Fresh networks. The first is the same whatever the operator."""
    rng, count = random_stream(plan.settings.seed, "network"), parts.operator.options["estimators"]
    made: list[Projector] = []
    with ExitStack() as stack:
        for _ in range(count):
            first = made[0].parameters() if made and plan.arch.module else None
            made.append(stack.enter_context(make_projector(plan, rng, parts.loss, unlike=first)))
        yield Learner(plan, made)

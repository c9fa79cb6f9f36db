"""One run, from its settings to its result."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fqi.fitted.architecture import Parameters
from fqi.fitted.context import Context, random_stream
from fqi.fitted.diagnostics import diagnose
from fqi.fitted.loop import Record, iterate
from fqi.fitted.plan import Plan, make_plan
from fqi.fitted.projectors import make_projector
from fqi.fitted.settings import Settings
from fqi.fitted.weigher import Weigher
from fqi.logger import Logger, Row
from fqi.mdp import Table

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn


@dataclass(frozen=True, eq=False)
class Result:
    """What a run ended with. `status` is "finished" or "diverged".

    `snapshots` has "step", (K,), and "q", "target" and "weights", (K, S, A), if asked for.
    """

    status: str
    backend: str
    q: Table = field(repr=False)
    weights: Table = field(repr=False)
    snapshots: dict[str, NDArray[Any]] = field(repr=False)
    _rows: list[Row] = field(repr=False)
    _parameters: Parameters = field(repr=False)
    _one_hot: bool = field(repr=False)
    _module: "nn.Module | None" = field(repr=False)

    @cached_property
    def progress(self) -> "pd.DataFrame":
        """The log: a row per iteration."""
        import pandas as pd

        return pd.DataFrame(self._rows)

    @cached_property
    def network(self) -> "nn.Module":
        """The fitted network as a torch module, whichever backend fitted it."""
        if self._module is not None:
            return self._module
        from fqi.networks import relu_network

        return relu_network(self._parameters, one_hot=self._one_hot)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """The contents of a run folder's q.npz."""
        return {
            "q": self.q,
            "weights": self.weights,
            **{f"network.{name}": array for name, array in self._parameters.items()},
            **{f"snapshot_{name}": array for name, array in self.snapshots.items()},
        }


def run(settings: Settings, *, logger: Logger | None = None) -> Result:
    """Run fitted Q-iteration once. Nothing is written or printed unless the `logger` does so."""
    if not isinstance(settings, Settings):
        raise TypeError(f"run takes fqi.Settings(...), not {type(settings).__name__}")
    return execute(make_plan(settings), logger or Logger(), on_row=lambda row: None)


def execute(plan: Plan, logger: Logger, on_row: Callable[[Row], None]) -> Result:
    """Drive the loop, logging each iteration and passing its row to `on_row`."""
    settings, weigher = plan.settings, Weigher(plan.scheme)
    rows: list[Row] = []
    kept: dict[int, Record] = {}
    rng = random_stream(settings.seed, "network")
    with make_projector(settings, plan.mdp, plan.arch, rng) as projector:
        ctx = Context(plan, projector, logger)
        previous, start = None, time.perf_counter()
        for record in iterate(ctx, projector, weigher):
            diagnose(ctx, plan.oracle, record, previous)
            logger.record_tabular("iteration_time", time.perf_counter() - start)
            rows.append(logger.dump_tabular())
            on_row(rows[-1])
            if settings.snapshot_every and ctx.iteration % settings.snapshot_every == 0:
                kept[ctx.iteration] = record
            previous, start = record, time.perf_counter()
    return Result(
        status="diverged" if record.diverged else "finished",
        backend=plan.backend,
        q=record.q.copy(),
        weights=record.weights.copy(),
        snapshots=_stacked(kept),
        _rows=rows,
        _parameters=projector.parameters(),
        _one_hot=plan.arch.features(plan.mdp) is None,
        _module=getattr(projector, "module", None) if plan.arch.module else None,
    )


def _stacked(kept: dict[int, Record]) -> dict[str, NDArray[Any]]:
    if not kept:
        return {}
    tables = {
        name: np.stack([getattr(record, name) for record in kept.values()])
        for name in ("q", "target", "weights")
    }
    return {"step": np.array(list(kept)), **tables}

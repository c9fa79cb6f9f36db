"""One run, from its settings to its result."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fqi.fitted.architecture import Parameters, scale_output
from fqi.fitted.context import Context
from fqi.fitted.diagnostics import diagnose, diagnose_on_request
from fqi.fitted.learner import make_learner
from fqi.fitted.loop import iterate
from fqi.fitted.parts import Parts
from fqi.fitted.plan import Plan, make_plan
from fqi.fitted.settings import Settings
from fqi.fitted.snapshots import TABLES
from fqi.logger import Logger, Row
from fqi.mdp import Table
from fqi.system import thread_count

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Result:
    """What a run ended with. `status` is "finished" or "diverged".

    If asked for, `snapshots` has "step", and "q", "target", "sampled_target" and "weights" at each.
    `parts` has the run's own copy of each part, under its setting's name, in the state that the run
    left it in. For "diagnostic" that is a list.
    """

    status: str
    backend: str
    q: Table = field(repr=False)
    weights: Table = field(repr=False)
    snapshots: dict[str, NDArray[Any]] = field(repr=False)
    parts: dict[str, Any] = field(repr=False)
    _rows: list[Row] = field(repr=False)
    _parameters: list[Parameters] = field(repr=False)
    _one_hot: bool = field(repr=False)
    _modules: "list[nn.Module | None]" = field(repr=False)  # a user's own
    _value_scale: float = field(repr=False)

    @cached_property
    def progress(self) -> "pd.DataFrame":
        """The log: a row per iteration."""
        import pandas as pd

        return pd.DataFrame(self._rows)

    @cached_property
    def network(self) -> "nn.Module":
        """The fitted network as a torch module, whichever backend fitted it."""
        from fqi.learning.networks import Mean, relu_network

        members: list[nn.Module] = []
        for parameters, module in zip(self._parameters, self._modules, strict=True):
            if module is None:
                module = relu_network(parameters, one_hot=self._one_hot)
            elif self._value_scale != 1:  # a hook leaves its class and its state dict as they are
                module.register_forward_hook(partial(_scale_hook, self._value_scale))
            members.append(module)
        return members[0] if len(members) == 1 else Mean(members)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """The contents of a run folder's q.npz, apart from the snapshots."""
        several = len(self._parameters) > 1
        return {
            "q": self.q,
            "weights": self.weights,
            **{
                f"network.members.{i}.{name}" if several else f"network.{name}": array
                for i, parameters in enumerate(self._parameters)
                for name, array in parameters.items()
            },
        }


def _scale_hook(scale: float, module: "nn.Module", inputs: object, output: "Tensor") -> "Tensor":
    return scale * output


def run(settings: Settings, *, logger: Logger | None = None, threads: int | None = None) -> Result:
    """Run fitted Q-iteration once. Nothing is written or printed unless the `logger` does so.

    A large fused run uses up to `threads` threads (one per core), whose number changes no bit.
    """
    if not isinstance(settings, Settings):
        raise TypeError(f"run takes fqi.Settings(...), not {type(settings).__name__}")
    threads = thread_count(threads)
    plan = replace(make_plan(settings), threads=threads)
    kept: defaultdict[str, list[Any]] = defaultdict(list)

    def keep(step: int, tables: dict[str, Table]) -> None:
        for name, value in {"step": step, **tables}.items():
            kept[name].append(value)

    result = execute(plan, logger or Logger(), on_row=lambda row: None, on_snapshot=keep)
    return replace(result, snapshots={name: np.array(kept.pop(name)) for name in list(kept)})


def execute(
    plan: Plan,
    logger: Logger,
    *,
    on_row: Callable[[Row], None],
    on_snapshot: Callable[[int, dict[str, Table]], None],
) -> Result:
    """Drive the loop, and log each iteration. Snapshots are passed on, and not kept."""
    parts, period = Parts(plan), plan.settings.snapshot_every
    logger._windows.clear()  # one that served an earlier run
    rows: list[Row] = []
    with make_learner(plan, parts) as learner:
        ctx = Context(plan, learner, parts.operator, logger)
        previous, start = None, time.perf_counter()
        for record in iterate(ctx, parts):
            diagnose(ctx, plan.oracle, record, previous)
            if math.isfinite(learner.size):
                diagnose_on_request(ctx, parts.diagnostics)
            logger.record_tabular("iteration_time", time.perf_counter() - start)
            rows.append(logger.dump_tabular())
            on_row(rows[-1])
            if period and ctx.iteration % period == 0:
                on_snapshot(ctx.iteration, {name: getattr(record, name) for name in TABLES})
            previous, start = record, time.perf_counter()
    instances = {slot.kind: slot.instance for slot in parts.all()}
    instances["diagnostic"] = [slot.instance for slot in parts.diagnostics]
    parameters = [estimator.parameters() for estimator in learner.estimators]
    modules: list[Any] = [None] * len(parameters)
    if plan.arch.module:
        modules = [vars(estimator)["module"] for estimator in learner.estimators]
    else:
        parameters = [scale_output(each, plan.value_scale) for each in parameters]
    return Result(
        status="diverged" if record.diverged else "finished",
        backend=plan.backend,
        q=record.q.copy(),
        weights=record.weights.copy(),
        snapshots={},
        parts=instances,
        _rows=rows,
        _parameters=parameters,
        _one_hot=plan.arch.features(plan.mdp) is None,
        _modules=modules,
        _value_scale=plan.value_scale,
    )

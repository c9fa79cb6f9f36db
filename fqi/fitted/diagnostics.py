"""From the state after a projection to a row of the log. docs/columns.md defines each column.

A diagnostic is a part that adds columns. It takes the Context, and returns them by name, or returns
one value for a column of its own name. Columns that need Q* are left out where there is no oracle.
"""

import math
import time
from collections import deque
from collections.abc import Mapping

import numpy as np

from fqi import dp
from fqi.fitted.parts import BuiltPart, Parts
from fqi.fitted.state import Context, State, Weights
from fqi.learning.oracle import Oracle, rms, scored_pairs
from fqi.logger import Row
from fqi.mdp import Table
from fqi.mdp.samples import Indices, Numbers

Columns = dict[str, float]

_DIVERGENCE_FACTOR = 10
_RETURNS_WINDOW = 50
_RANK_SHARE = 0.99


class Diagnostics:
    """Logs a run's rows, and remembers what later rows need of earlier ones."""

    def __init__(self, state: State, parts: Parts) -> None:
        self._state, self._parts = state, parts
        self._size_limit = _DIVERGENCE_FACTOR * max(state.plan.value_bound, state.learner.size)
        self._scored = scored_pairs(state.plan.mdp)
        self._diverged = False
        self._previous_error: Table | None = None  # (Q - Y)²
        self._recent: dict[str, deque[float]] = {
            name: deque(maxlen=_RETURNS_WINDOW) for name in ("returns", "returns_normalized")
        }
        state.logger._windows.clear()  # of any earlier run

    def log_row(self, first_weights: Weights, start: float) -> Row:
        """Let the parts see the finished projection, and then write every column that applies."""
        state, logger, oracle = self._state, self._state.logger, self._state.plan.oracle
        is_finite = math.isfinite(state.learner.size)
        reference = None
        if oracle:
            reference = state.reference() if is_finite else oracle.q_star
        self._diverged |= not is_finite or self._size(reference) > self._size_limit
        if is_finite:
            for each in self._parts.all():
                each.hook("after_projection", state)

        squared_error = np.square(state.last_q - state.target)
        columns: Columns = {}
        if oracle and reference is not None:
            with logger.timer("eval_policy"):
                columns |= oracle.returns(state.last_q)
            columns |= oracle.errors(state.last_q, reference)
        columns["diverged"] = self._diverged
        columns |= _fit_columns(state, self._scored, reference)
        columns |= _entropy_columns(first_weights.table, int(state.plan.mdp.allowed.sum()))
        columns |= _shift_columns(state, self._previous_error)
        columns |= _sample_columns(state, squared_error)
        if oracle and reference is not None:
            columns |= self._moving_means(columns)
            columns |= _q_star_columns(state, oracle, reference)
        self._previous_error = squared_error

        for name, value in columns.items():
            logger.record_tabular(name, value)
        if is_finite:
            for diagnostic in self._parts.diagnostics:
                _record_own_columns(state, diagnostic)
        logger.record_tabular("iteration_time", time.perf_counter() - start)
        return logger.dump_tabular()

    def _size(self, reference: Table | None) -> float:
        """An operator that aims elsewhere may do so at a far larger Q, which is no divergence."""
        state = self._state
        if reference is None or reference is state.q_star:
            return state.learner.size
        return float(np.abs(state.learner.q - reference + state.q_star).max())

    def _moving_means(self, columns: Columns) -> Columns:
        means = {}
        for name, recent in self._recent.items():
            recent.append(columns[name])
            means[f"{name}_{_RETURNS_WINDOW}_step_mean"] = sum(recent) / len(recent)
        return means


def _fit_columns(state: State, scored: Indices, reference: Table | None) -> Columns:
    """Among them the three terms of Q - Q* = (Q - Ŷ) + (Ŷ - Y) + (Y - Q*)."""
    data, q, target = state.data, state.last_q, state.target
    sampled_target = data.sampled_target(target)
    losses = [math.nan]
    if math.isfinite(state.learner.size):
        estimators = zip(state.learner.tables, data.targets, state.weights.masses, strict=True)
        losses = [w @ (table.take(data.pair) - y) ** 2 for table, y, w in estimators]
    columns = {
        "project_loss": float(np.mean(losses)),
        "fit_steps": state.fit_step,
        "fit_q_value_mean": q.take(scored).mean(),
        "fit_qvalue_weighted_mean": (state.weights.table * q).sum(),
        "target_q_value_mean": target.take(scored).mean(),
        "fit_error_rms": rms((q - sampled_target).take(scored)),
        "sampling_error_rms": rms((sampled_target - target).take(scored)),
    }
    if reference is not None:
        columns["propagated_error_rms"] = rms((target - reference).take(scored))
    return columns


def _entropy_columns(weights: Table, num_pairs: int) -> Columns:
    positive = weights[weights > 0]
    entropy = abs(float((positive * np.log(positive)).sum()))
    return {
        "weight_entropy": entropy,
        "weight_entropy_normalized": entropy / math.log(num_pairs) if num_pairs > 1 else 1.0,
    }


def _shift_columns(state: State, previous_error: Table | None) -> Columns:
    """How far the weights moved, and what that does to the previous fit's loss."""
    distance = old = new = math.nan
    if previous_error is not None:
        distance = np.abs(state.weights.table - state.previous_weights).sum() / 2
        old = float((state.previous_weights * previous_error).sum())
        new = float((state.weights.table * previous_error).sum())
    return {
        "distributional_shift_tv": distance,
        "distributional_shift_old_loss": old,
        "distributional_shift_new_loss": new,
        "distributional_shift_diff_loss": new - old,
        "distributional_shift_abs_diff_loss": abs(new - old),
    }


def _sample_columns(state: State, squared_error: Table) -> Columns:
    data = state.data
    if data.samples is None:
        return {}
    return {
        "total_samples": max(state.sampler.total, data.samples.count.sum()),
        "validation_loss_sampling": (data.population * squared_error).sum(),
        "validation_loss_reweighted": (state.weights.validation * squared_error).sum(),
    }


def _q_star_columns(state: State, oracle: Oracle, reference: Table) -> Columns:
    columns = _differences("tq_q*_diff", oracle.scored(state.target - reference))
    if state.settings.log_proj_qstar or state.best_fit is not None:
        best_fit = state.q_star_proj
        columns |= _differences("q*_proj_diff", oracle.scored(state.last_q - best_fit))
        columns |= _spread("ground_truth_error", np.abs(oracle.scored(oracle.q_star - best_fit)))
    return columns


def _differences(name: str, values: Numbers) -> Columns:
    return _spread(name, values) | _spread(f"{name}_abs", np.abs(values))


def _spread(name: str, values: Numbers) -> Columns:
    return {f"{name}_mean": values.mean(), f"{name}_max": values.max(), f"{name}_min": values.min()}


def _record_own_columns(state: State, diagnostic: BuiltPart) -> None:
    answer = diagnostic(state)
    if answer is None:
        return
    if not isinstance(answer, Mapping):
        instance = diagnostic.instance
        answer = {getattr(instance, "__name__", type(instance).__name__): answer}
    with diagnostic.naming_errors():
        for name, value in answer.items():
            if name in state.logger._row or name == "iteration_time":
                raise ValueError(f"the log already has a column {name!r}; choose another name")
            state.logger.record_tabular(name, value)


# The built-in diagnostics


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

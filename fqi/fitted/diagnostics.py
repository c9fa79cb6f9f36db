"""From an iteration's record to a row of the log. docs/columns.md defines each column."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fqi.fitted.context import Context
from fqi.fitted.loop import Record
from fqi.fitted.slot import Slot
from fqi.learning.oracle import Oracle
from fqi.logger import Logger
from fqi.mdp import Table

_RETURNS_WINDOW = 50


def diagnose(ctx: Context, oracle: Oracle, record: Record, previous: Record | None) -> None:
    """Record every column that applies."""
    logger = ctx.logger
    with logger.timer("eval_policy"):
        returns = oracle.returns(record.q)
    columns = {
        **returns,
        **oracle.errors(record.q, record.reference),
        "diverged": record.diverged,
        **_projection(oracle, record, ctx.fit_step),
        **_entropy(record.first_weights, int(ctx.mdp.allowed.sum())),
        **_shift(record, previous),
        **_samples(ctx, record),
    }
    for key, value in columns.items():
        logger.record_tabular(key, value)
    for key in ("returns", "returns_normalized"):
        logger.record_tabular_moving(key, returns[key], n=_RETURNS_WINDOW)
    _record_difference(logger, "tq_q*_diff", oracle.scored(record.target - record.reference))
    if ctx.settings.log_proj_qstar or "q_star_proj" in vars(ctx):
        best_error = np.abs(oracle.scored(oracle.q_star - ctx.q_star_proj))
        _record_difference(logger, "q*_proj_diff", oracle.scored(record.q - ctx.q_star_proj))
        logger.record_tabular_stats("ground_truth_error", best_error)


def diagnose_on_request(ctx: Context, diagnostics: Sequence[Slot]) -> None:
    """Record what each returns: a mapping of columns, or one value under its own name."""
    for diagnostic in diagnostics:
        answer = diagnostic(ctx)
        if answer is None:
            continue
        name = getattr(diagnostic.instance, "__name__", type(diagnostic.instance).__name__)
        with diagnostic.blamed():
            for key, value in (answer if isinstance(answer, Mapping) else {name: answer}).items():
                if key in ctx.logger._row or key == "iteration_time":
                    raise ValueError(f"the log already has a column {key!r}; choose another name")
                ctx.logger.record_tabular(key, value)


def _record_difference(logger: Logger, key: str, difference: Table) -> None:
    logger.record_tabular_stats(key, difference)
    logger.record_tabular_stats(f"{key}_abs", np.abs(difference))


def _projection(oracle: Oracle, record: Record, fit_steps: int) -> dict[str, float]:
    sampled_target = record.sampled_target
    return {
        "project_loss": record.squared_error,
        "fit_steps": fit_steps,
        "fit_q_value_mean": oracle.scored(record.q).mean(),
        "fit_qvalue_weighted_mean": (record.weights * record.q).sum(),
        "target_q_value_mean": oracle.scored(record.target).mean(),
        "fit_error_rms": oracle.rms(record.q - sampled_target),
        "sampling_error_rms": oracle.rms(sampled_target - record.target),
        "propagated_error_rms": oracle.rms(record.target - record.reference),
    }


def _samples(ctx: Context, record: Record) -> dict[str, float]:
    if record.data.samples is None:
        return {}
    return {
        "total_samples": max(ctx._sampler.total, record.data.samples.count.sum()),
        "validation_loss_sampling": _loss(record.data.population, record),
        "validation_loss_reweighted": _loss(ctx.validation_weights, record),
    }


def _entropy(weights: Table, num_pairs: int) -> dict[str, float]:
    positive = weights[weights > 0]
    entropy = abs(float((positive * np.log(positive)).sum()))
    return {
        "weight_entropy": entropy,
        "weight_entropy_normalized": entropy / math.log(num_pairs) if num_pairs > 1 else 1.0,
    }


def _shift(record: Record, previous: Record | None) -> dict[str, float]:
    """How far the weights moved, and what that does to the previous fit's loss."""
    distance = old = new = math.nan
    if previous:
        distance = np.abs(record.weights - previous.weights).sum() / 2
        old, new = _loss(previous.weights, previous), _loss(record.weights, previous)
    return {
        "distributional_shift_tv": distance,
        "distributional_shift_old_loss": old,
        "distributional_shift_new_loss": new,
        "distributional_shift_diff_loss": new - old,
        "distributional_shift_abs_diff_loss": abs(new - old),
    }


def _loss(weights: Table, record: Record) -> float:
    return float((weights * np.square(record.q - record.target)).sum())

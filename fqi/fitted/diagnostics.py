"""From an iteration's record to a row of the log. docs/columns.md defines each column."""

import math

import numpy as np

from fqi.fitted.context import Context
from fqi.fitted.loop import Record
from fqi.logger import Logger
from fqi.mdp import Table
from fqi.oracle import Oracle

_RETURNS_WINDOW = 50


def diagnose(ctx: Context, oracle: Oracle, record: Record, previous: Record | None) -> None:
    """Record every column that applies."""
    logger = ctx.logger
    with logger.timer("eval_policy"):
        returns = oracle.returns(record.q)
    columns = {
        **returns,
        **oracle.errors(record.q),
        "diverged": record.diverged,
        **_projection(oracle, record),
        **_entropy(record.first_weights, int(ctx.mdp.allowed.sum())),
        **_shift(record, previous),
    }
    for key, value in columns.items():
        logger.record_tabular(key, value)
    for key in ("returns", "returns_normalized"):
        logger.record_tabular_moving(key, returns[key], n=_RETURNS_WINDOW)
    _record_difference(logger, "tq_q*_diff", oracle.scored(record.target - oracle.q_star))
    if ctx.settings.log_proj_qstar or "q_star_proj" in vars(ctx):
        best_error = np.abs(oracle.scored(oracle.q_star - ctx.q_star_proj))
        _record_difference(logger, "q*_proj_diff", oracle.scored(record.q - ctx.q_star_proj))
        logger.record_tabular_stats("ground_truth_error", best_error)


def _record_difference(logger: Logger, key: str, difference: Table) -> None:
    logger.record_tabular_stats(key, difference)
    logger.record_tabular_stats(f"{key}_abs", np.abs(difference))


def _projection(oracle: Oracle, record: Record) -> dict[str, float]:
    return {
        "project_loss": _loss(record.weights, record),
        "fit_steps": record.fit_steps,
        "fit_q_value_mean": oracle.scored(record.q).mean(),
        "fit_qvalue_weighted_mean": (record.weights * record.q).sum(),
        "target_q_value_mean": oracle.scored(record.target).mean(),
        "fit_error_rms": oracle.rms(record.q - record.target),
        "sampling_error_rms": 0.0,  # exact data has none
        "propagated_error_rms": oracle.rms(record.target - oracle.q_star),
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

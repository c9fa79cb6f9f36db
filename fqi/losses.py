"""Losses in pure torch. They know no network, and return one value per sample.

The caller weighs the samples and reduces. A target never carries a gradient.
"""

from torch import Tensor

from fqi.checks import NON_NEGATIVE, POSITIVE

__all__ = ["cql", "huber", "mse"]


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    """(prediction - target)², in the shape of its arguments."""
    return _error(prediction, target).square()


def huber(prediction: Tensor, target: Tensor, *, delta: float = 1.0) -> Tensor:
    """With e = |prediction - target|: e²/2 up to `delta`, and delta (e - delta/2) beyond."""
    error = _error(prediction, target).abs()
    inner = error.clamp(max=POSITIVE.number("delta", delta))
    return inner * (error - inner / 2)


def cql(prediction: Tensor, target: Tensor, *, q: Tensor, c: float = 0.1) -> Tensor:
    """mse + c (logsumexp_a Q(s,·) - Q(s,a)): conservative Q-learning (Kumar et al., 2020).

    `prediction` is Q(s,a), (B,), and `q` is Q(s,·), (B, A), with -inf at forbidden actions.
    """
    if q.shape[:-1] != prediction.shape:
        raise ValueError(f"q has shape {tuple(q.shape)}, but prediction {tuple(prediction.shape)}")
    return mse(prediction, target) + NON_NEGATIVE.number("c", c) * (q.logsumexp(-1) - prediction)


def _error(prediction: Tensor, target: Tensor) -> Tensor:
    # Broadcasting (B, 1) against (B,) would compare every sample with every other.
    if prediction.shape != target.shape:
        raise ValueError(
            f"prediction has shape {tuple(prediction.shape)}, but target {tuple(target.shape)}"
        )
    return prediction - target.detach()

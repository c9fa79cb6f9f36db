"""Losses in pure torch. They know no network, and return one value per sample.

The caller weighs the samples and reduces. A target never carries a gradient.
"""

from torch import Tensor

__all__ = ["mse"]


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    """(prediction - target)², in the shape of its arguments."""
    return _error(prediction, target).square()


def _error(prediction: Tensor, target: Tensor) -> Tensor:
    # Broadcasting (B, 1) against (B,) would compare every sample with every other.
    if prediction.shape != target.shape:
        raise ValueError(
            f"prediction has shape {tuple(prediction.shape)}, but target {tuple(target.shape)}"
        )
    return prediction - target.detach()

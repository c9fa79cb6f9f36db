import pytest
import torch

import fqi


def test_mse_is_per_sample_and_leaves_the_target_alone():
    prediction, target = (torch.tensor(x, requires_grad=True) for x in ([1.0, 5.0], [2.0, 2.0]))
    loss = fqi.losses.mse(prediction, target)
    loss.sum().backward()
    assert (loss.tolist(), prediction.grad.tolist(), target.grad) == ([1, 9], [-2, 6], None)


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"shape \(3, 1\), but target \(3,\)"):
        fqi.losses.mse(torch.zeros(3, 1), torch.zeros(3))

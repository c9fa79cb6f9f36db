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


@pytest.mark.parametrize("delta", [0.5, 1, 3])
def test_huber_equals_torchs(delta):
    prediction, target = torch.linspace(-4, 4, 17, requires_grad=True), torch.zeros(17)
    ours = fqi.losses.huber(prediction, target, delta=delta)
    theirs = torch.nn.functional.huber_loss(prediction, target, reduction="none", delta=delta)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), prediction) for x in (ours, theirs)))


def test_cqls_penalty_is_the_cross_entropy_of_the_action_taken():
    q, action = torch.tensor([[1.0, 2, -torch.inf], [0, 5, 1]]), torch.tensor([0, 2])
    prediction = q[[0, 1], action]
    penalty = torch.nn.functional.cross_entropy(q, action, reduction="none")
    loss = fqi.losses.cql(prediction, torch.zeros(2), q=q, c=0.5)
    torch.testing.assert_close(loss, prediction**2 + 0.5 * penalty)

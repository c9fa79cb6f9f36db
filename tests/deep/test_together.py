"""Tools that were made for one agent, on the others."""

import pytest
import torch

from fqi import deep
from fqi.deep.plan import make_plan
from fqi.deep.probes.actors import Actor
from fqi.deep.probes.gradients import find_critic
from fqi.deep.runner import try_agent

from agents import built, corridor


@pytest.mark.parametrize("name", ["a2c", "a3c", "elastic", "empowerment"])
def test_every_softmax_actor_can_be_examined(name):
    with built(name, env=corridor(), arch="4") as (agent, ctx):
        logits = Actor(agent, ctx.plan).logits(states := torch.arange(4))
        assert logits.argmax(1).tolist() == list(agent.act(states.numpy(), greedy=True))


def test_a3c_has_a_critic_to_probe():
    with built("a3c", env=corridor(), arch="4") as (agent, _):
        critic, outputs = find_critic(agent, "lambda"), agent.network(torch.arange(4))
    assert torch.equal(critic.read(outputs)[:, 0], outputs[1])


def test_elastics_replays_count_against_the_memory():
    one, three = (try_agent(make_plan("elastic", {"processes": n})) for n in (1, 3))
    assert three == 3 * one > 0


def test_gcsl_is_no_expert(tmp_path):
    deep.run("gcsl", steps=8, horizon=4, arch="4", eval_episodes=1).save(tmp_path / "goals.pt")
    with pytest.raises(ValueError, match="needs a goal"):
        deep.run("td-lambda", expert=tmp_path / "goals.pt", buffer_size=10, steps=1)

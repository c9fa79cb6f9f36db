"""What a checkpoint has to learn from, and how noisy its gradient is.

For each rollout k, g_k = -∇ mean_t (G_t - V_t) log π(a_t), by the first layer's weights. G is the
return to the rollout's end, and bootstraps there. The gradient variance is mean_i Var_k g_ki.
"""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from fqi import losses
from fqi.deep.agents.a2c import A2C
from fqi.deep.agents.a2c_parts import Variance
from fqi.deep.examining.actors import Actor
from fqi.deep.examining.episodes import Episode, play_episodes
from fqi.deep.examining.familiarity import VAE
from fqi.deep.returns import lambda_returns

_EPISODE_STEPS, _ROLLOUT_STEPS = 400, 30


def measure(actor: Actor, count: int, vae: VAE | None = None) -> dict[str, float]:
    """Each column that this actor can have, from `count` episodes in environments of their own."""
    with closing(actor.problem.make(count, actor.plan.seed("evaluation"))) as envs:
        episodes = play_episodes(actor, envs, _EPISODE_STEPS)
    with actor.working():
        columns = learning_signal(actor, episodes, vae)
        return columns | (gradient_variance(actor, episodes) if actor.has_critic else {})


@torch.no_grad()
def learning_signal(actor: Actor, episodes: Sequence[Episode], vae: VAE | None) -> dict[str, float]:
    """The variance of the episodes' mean rewards, and means over all their steps."""
    found: dict[str, list[Tensor]] = {"entropy": [], "prediction_error": [], "elbo": []}
    for episode in episodes:
        seen = actor.tensor(episode.observations)
        found["entropy"].append(losses.entropy(actor.logits(seen[:-1], episode.allowed)))
        if isinstance(actor.agent, A2C) and (predictor := actor.agent._predictor):
            features = actor.agent.network.body(seen[:-1])
            errors = predictor(features, actor.tensor(episode.action), seen[1:])
            found["prediction_error"].append(errors[actor.tensor(~episode.reset)])
        if vae:
            found["elbo"].append(vae.familiarity(seen[:-1]))
    variance = np.var([episode.reward.mean() for episode in episodes], ddof=1)
    means = {name: float(torch.cat(values).mean()) for name, values in found.items() if values}
    return {"reward_variance": float(variance)} | means


def gradient_variance(actor: Actor, episodes: Sequence[Episode]) -> dict[str, float]:
    """A rollout is the start of an episode."""
    first_layer = next(x for x in actor.network.parameters() if x.requires_grad)
    gradients, errors = Variance(), []
    for episode in episodes:
        logits, values = actor.network(actor.tensor(episode.observations[: _ROLLOUT_STEPS + 1]))
        action, reward, terminated = (column[:_ROLLOUT_STEPS] for column in episode[1:4])
        discount, next_value = actor.problem.discount * ~terminated, values[1:].numpy(force=True)
        returns = lambda_returns(reward, discount, next_value, ended=terminated, td_lambda=1)
        advantage = actor.tensor(returns) - values[:-1].detach()
        logits = actor.masked(logits[:-1], episode.masks(_ROLLOUT_STEPS))
        loss = losses.policy_gradient(logits, actor.tensor(action), advantage).mean()
        gradients.add(torch.autograd.grad(loss, first_layer)[0])
        errors.append(advantage.square())
    return {
        "grad_variance": float(gradients.mean_variance()),
        "value_error": float(torch.cat(errors).mean()),
    }

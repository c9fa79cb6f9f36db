"""Episodes that an actor plays for a probe, drawing its actions as it does while it learns.

How familiar a state is: its ELBO under a small variational autoencoder of a set of states.

    ELBO(s) = E_q(z|s) log p(x | z) - KL(q(z | s) ‖ N(0, I)) ≤ log p(x)

x is the newest frame of s. p is categorical over numbered states, and otherwise Gaussian.

What a checkpoint has to learn from, and how noisy its gradient is.

For each rollout k, g_k = -∇ mean_t (G_t - V_t) log π(a_t), by the first layer's weights. G is the
return to the rollout's end, and bootstraps there. The gradient variance is mean_i Var_k g_ki.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from PIL import Image
from torch import Tensor, nn

from fqi import losses
from fqi.deep.actions import or_first_allowed
from fqi.deep.agents.a2c import A2C, Variance
from fqi.deep.bodies import Decoder, make_body, newest_frames
from fqi.deep.evaluation import draw_actions
from fqi.deep.probes.actors import Actor, StateSet
from fqi.deep.probes.playback import Film
from fqi.deep.returns import lambda_returns
from fqi.deep.step import Array, Environments, Flags, Step

_FILMED_STEPS = 1000


class Episode(NamedTuple):
    """The first T steps of a game. There are T + 1 observations."""

    observations: Array
    action: Array
    reward: Array
    terminated: Array  # also at a lost life
    reset: Array
    allowed: Flags | None = None

    def masks(self, count: int) -> Flags | None:
        """Those of the first steps."""
        return None if self.allowed is None else self.allowed[:count]


class FilmedGame(NamedTuple):
    """For each of T frames: π, (T, A), and curves by their names, each (T,)."""

    frames: list[Image.Image]
    per_second: float
    action: Array
    action_names: list[str]
    policy: Array
    curves: dict[str, Array]


@torch.no_grad()
def play_episodes(
    actor: Actor, envs: Environments, limit: int, watch: Callable[[Step], None] | None = None
) -> list[Episode]:
    """The first game of each environment, up to `limit` steps."""
    seen = [[observation.copy()] for observation in envs.observation]
    playing = np.ones(len(seen), bool)
    rows: list[tuple[Array, ...]] = []
    with actor.working() as rng:
        while playing.any() and len(rows) < limit:
            action = draw_actions(actor.logits(actor.tensor(envs.observation), envs.allowed), rng)
            step = envs.step(or_first_allowed(action, envs.allowed))
            row = action, step.reward, step.terminated, step.reset
            rows.append(row if step.allowed is None else (*row, step.allowed))
            for i in np.flatnonzero(playing):
                seen[i].append(step.next_observation[i].copy())
            playing &= ~step.reset
            if watch:
                watch(step)
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    return [
        Episode(np.array(each), *(column[: len(each) - 1, i] for column in columns))
        for i, each in enumerate(seen)
    ]


def check_filmable(actor: Actor) -> None:
    """Refuse an environment that draws nothing, before any other work."""
    with closing(actor.problem.make(1, 0, render=True)) as envs:
        envs.render()


@torch.no_grad()
def film_game(actor: Actor, vae: "VAE | None") -> FilmedGame:
    """A game, with what the actor made of each frame."""
    with closing(actor.problem.make(1, actor.plan.seed("evaluation"), render=True)) as envs:
        film = Film(envs)
        (episode,) = play_episodes(actor, envs, _FILMED_STEPS, film.add)
    count = min(len(film.frames), len(episode.action))
    observations, curves = actor.tensor(episode.observations[:count]), {}
    with actor.working():
        policy = actor.logits(observations, episode.masks(count)).softmax(1).numpy(force=True)
        if actor.has_critic:
            curves["value"] = actor.network(observations)[1].numpy(force=True)
        if vae:
            curves["elbo"] = vae.familiarity(observations).numpy(force=True)
    mdp = actor.problem.mdp
    names = list(map(str, (mdp and mdp.action_names) or range(policy.shape[1])))
    return FilmedGame(
        film.frames[:count], envs.steps_per_second, episode.action[:count], names, policy, curves
    )


_LATENTS, _DRAWS, _LR = 16, 4, 1e-3
_VAE_SAMPLE, _LEAST_SPREAD = 1000, 0.02  # with no floor, a constant pixel has an infinite density


class VAE(nn.Module):
    """It decodes to multiples of the spread of `examples`, around their mean."""

    def __init__(self, actor: Actor, examples: Tensor) -> None:
        super().__init__()
        self._problem = problem = actor.problem
        body, width = make_body(actor.plan.arch, problem, nn.Linear)
        self.encoder = nn.Sequential(body, head := nn.Linear(width, 2 * _LATENTS))
        for parameter in head.parameters():  # so that q starts as the prior
            nn.init.zeros_(parameter)
        self.decoder = Decoder(_LATENTS, problem)
        self.log_noise = nn.Parameter(torch.zeros(()))
        frames = newest_frames(examples, problem)
        self._centre, self._spread = frames.mean(0), frames.std(0).clamp(min=_LEAST_SPREAD)

    def forward(self, observations: Tensor, draws: int = 1) -> Tensor:
        """An estimate of each ELBO, (B,)."""
        mean, log_std = self.encoder(observations).chunk(2, 1)
        log_std = log_std.clamp(-10, 10)  # a strange state must not overflow
        frames, std = newest_frames(observations, self._problem), log_std.exp()
        decoded = (self.decoder(mean + std * torch.randn_like(std)) for _ in range(draws))
        likelihood = torch.stack([self._log_likelihood(each, frames) for each in decoded]).mean(0)
        return likelihood - ((mean.square() + std.square() - 1) / 2 - log_std).sum(1)  # type: ignore[no-any-return]

    @torch.no_grad()
    def familiarity(self, observations: Tensor) -> Tensor:
        return torch.cat([self(batch, _DRAWS) for batch in torch.split(observations, 100)])

    def _log_likelihood(self, decoded: Tensor, frames: Tensor) -> Tensor:
        if isinstance(self._problem.observation_space, spaces.Discrete):
            return -losses.cross_entropy(decoded, frames)
        mean, std = self._centre + self._spread * decoded, self._spread * self.log_noise.exp()
        normal = torch.distributions.Normal(mean, std, validate_args=False)
        return normal.log_prob(frames).flatten(1).sum(1)  # type: ignore[no-untyped-call, no-any-return]


def fit_vae(actor: Actor, states: StateSet, epochs: int) -> VAE:
    with actor.working():
        vae = VAE(actor, states.sample(_VAE_SAMPLE)).to(actor.device)
        states.fit(vae, lambda observations: -vae(observations), epochs=epochs, lr=_LR)
    return vae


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

"""What an actor has to learn from, how noisy its gradient is, and how familiar its states are.

For each rollout k, g_k = -∇ mean_t (G_t - V_t) log π(a_t), by the first layer's weights. G is the
return to the rollout's end, and bootstraps there. The gradient variance is mean_i Var_k g_ki.

A state's familiarity is its ELBO under a small variational autoencoder of a set of states:

    ELBO(s) = E_q(z|s) log p(x | z) - KL(q(z | s) ‖ N(0, I)) ≤ log p(x)

x is the newest frame of s. p is categorical over numbered states, and otherwise Gaussian.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from PIL import Image
from torch import Tensor, nn

from fqi import losses
from fqi.deep.actions import draw_actions, or_first_allowed
from fqi.deep.agents.a2c import A2C, Variance
from fqi.deep.bodies import Decoder, make_body, newest_frames
from fqi.deep.probes.actors import Actor, StateSet
from fqi.deep.probes.playback import Film
from fqi.deep.step import Array, Environments, Flags, Step
from fqi.learning.returns import lambda_returns

_EPISODE_STEPS = 400
_ROLLOUT_STEPS = 30
_FILMED_STEPS = 1000

_VAE_LATENTS = 16
_VAE_DRAWS = 4
_VAE_LR = 1e-3
_VAE_EXAMPLES = 1000
_LEAST_SPREAD = 0.02  # with no floor, a constant pixel has an infinite density


def measure(actor: Actor, count: int, vae: VAE | None = None) -> dict[str, float]:
    """Each column that this actor can have, from `count` episodes in environments of their own."""
    with closing(actor.problem.make(count, actor.plan.seed("evaluation"))) as envs:
        episodes = _play_episodes(actor, envs, _EPISODE_STEPS)
    with actor.working():
        columns = _learning_signal(actor, episodes, vae)
        if actor.has_critic:
            columns |= _gradient_variance(actor, episodes)
    return columns


@torch.no_grad()
def _learning_signal(
    actor: Actor, episodes: Sequence[Episode], vae: VAE | None
) -> dict[str, float]:
    """The variance of the episodes' mean rewards, and means over all their steps."""
    predictor = actor.agent.predictor if isinstance(actor.agent, A2C) else None
    per_step: dict[str, list[Tensor]] = {"entropy": [], "prediction_error": [], "elbo": []}
    for episode in episodes:
        seen = actor.tensor(episode.observations)
        observation, next_observation = seen[:-1], seen[1:]
        per_step["entropy"].append(losses.entropy(actor.logits(observation, episode.allowed)))
        if predictor:
            features = actor.agent.network.body(observation)
            errors = predictor(features, actor.tensor(episode.action), next_observation)
            per_step["prediction_error"].append(errors[actor.tensor(~episode.reset)])
        if vae:
            per_step["elbo"].append(vae.familiarity(observation))
    variance = np.var([episode.reward.mean() for episode in episodes], ddof=1)
    means = {name: float(torch.cat(values).mean()) for name, values in per_step.items() if values}
    return {"reward_variance": float(variance)} | means


def _gradient_variance(actor: Actor, episodes: Sequence[Episode]) -> dict[str, float]:
    """A rollout is the start of an episode."""
    first_layer = next(x for x in actor.network.parameters() if x.requires_grad)
    gradients = Variance()
    squared_errors = []
    for episode in episodes:
        rollout = episode.first(_ROLLOUT_STEPS)
        logits, values = actor.network(actor.tensor(rollout.observations))
        discount = actor.problem.discount * ~rollout.terminated
        next_value = values[1:].numpy(force=True)
        returns = lambda_returns(
            rollout.reward, discount, next_value, ended=rollout.terminated, td_lambda=1
        )
        advantage = actor.tensor(returns) - values[:-1].detach()
        logits = actor.masked(logits[:-1], rollout.allowed)
        loss = losses.policy_gradient(logits, actor.tensor(rollout.action), advantage).mean()
        (gradient,) = torch.autograd.grad(loss, first_layer)
        gradients.add(gradient)
        squared_errors.append(advantage.square())
    return {
        "grad_variance": float(gradients.mean_variance()),
        "value_error": float(torch.cat(squared_errors).mean()),
    }


# Familiarity


def fit_vae(actor: Actor, states: StateSet, epochs: int) -> VAE:
    with actor.working():
        vae = VAE(actor, states.sample(_VAE_EXAMPLES)).to(actor.device)
        states.fit(vae, lambda observations: -vae(observations), epochs=epochs, lr=_VAE_LR)
    return vae


class VAE(nn.Module):
    """It decodes to multiples of the spread of `examples`, around their mean."""

    def __init__(self, actor: Actor, examples: Tensor) -> None:
        super().__init__()
        self._problem = actor.problem
        body, width = make_body(actor.plan.arch, actor.problem, nn.Linear)
        head = nn.Linear(width, 2 * _VAE_LATENTS)
        for parameter in head.parameters():  # so that q starts as the prior
            nn.init.zeros_(parameter)
        self.encoder = nn.Sequential(body, head)
        self.decoder = Decoder(_VAE_LATENTS, actor.problem)
        self.log_noise = nn.Parameter(torch.zeros(()))
        frames = newest_frames(examples, actor.problem)
        self._centre = frames.mean(0)
        self._spread = frames.std(0).clamp(min=_LEAST_SPREAD)

    def forward(self, observations: Tensor, draws: int = 1) -> Tensor:
        """An estimate of each ELBO, (B,)."""
        mean, log_std = self.encoder(observations).chunk(2, 1)
        log_std = log_std.clamp(-10, 10)  # a strange state must not overflow
        std = log_std.exp()
        frames = newest_frames(observations, self._problem)
        log_likelihoods = []
        for _ in range(draws):
            z = mean + std * torch.randn_like(std)
            log_likelihoods.append(self._log_likelihood(self.decoder(z), frames))
        kl: Tensor = ((mean.square() + std.square() - 1) / 2 - log_std).sum(1)
        return torch.stack(log_likelihoods).mean(0) - kl

    @torch.no_grad()
    def familiarity(self, observations: Tensor) -> Tensor:
        return torch.cat([self(batch, _VAE_DRAWS) for batch in torch.split(observations, 100)])

    def _log_likelihood(self, decoded: Tensor, frames: Tensor) -> Tensor:
        if isinstance(self._problem.observation_space, spaces.Discrete):
            return -losses.cross_entropy(decoded, frames)
        mean = self._centre + self._spread * decoded
        std = self._spread * self.log_noise.exp()
        normal = torch.distributions.Normal(mean, std, validate_args=False)
        log_density: Tensor = normal.log_prob(frames)  # type: ignore[no-untyped-call]
        return log_density.flatten(1).sum(1)


# One game on film


class FilmedGame(NamedTuple):
    """For each of T frames: π, (T, A), and curves by their names, each (T,)."""

    frames: list[Image.Image]
    per_second: float
    action: Array
    action_names: list[str]
    policy: Array
    curves: dict[str, Array]


def check_filmable(actor: Actor) -> None:
    """Refuse an environment that draws nothing, before any other work."""
    with closing(actor.problem.make(1, 0, render=True)) as envs:
        envs.render()


@torch.no_grad()
def film_game(actor: Actor, vae: VAE | None) -> FilmedGame:
    """A game, with what the actor made of each frame."""
    with closing(actor.problem.make(1, actor.plan.seed("evaluation"), render=True)) as envs:
        film = Film(envs)
        (episode,) = _play_episodes(actor, envs, _FILMED_STEPS, film.add)
    episode = episode.first(len(film.frames))
    observations = actor.tensor(episode.observations[:-1])
    curves = {}
    with actor.working():
        policy = actor.logits(observations, episode.allowed).softmax(1).numpy(force=True)
        if actor.has_critic:
            _, values = actor.network(observations)
            curves["value"] = values.numpy(force=True)
        if vae:
            curves["elbo"] = vae.familiarity(observations).numpy(force=True)
    mdp = actor.problem.mdp
    names = mdp.action_names if mdp and mdp.action_names else range(policy.shape[1])
    return FilmedGame(
        frames=film.frames[: len(episode.action)],
        per_second=envs.steps_per_second,
        action=episode.action,
        action_names=[str(name) for name in names],
        policy=policy,
        curves=curves,
    )


# The episodes that an actor plays for these probes


class Episode(NamedTuple):
    """The first T steps of a game. There are T + 1 observations."""

    observations: Array
    action: Array
    reward: Array
    terminated: Array  # also at a lost life
    reset: Array
    allowed: Flags | None = None

    def first(self, steps: int) -> Episode:
        return Episode(
            observations=self.observations[: steps + 1],
            action=self.action[:steps],
            reward=self.reward[:steps],
            terminated=self.terminated[:steps],
            reset=self.reset[:steps],
            allowed=None if self.allowed is None else self.allowed[:steps],
        )


@torch.no_grad()
def _play_episodes(
    actor: Actor, envs: Environments, limit: int, watch: Callable[[Step], None] | None = None
) -> list[Episode]:
    """The first game of each environment, up to `limit` steps. Actions are drawn as in training."""
    names = ["action", "reward", "terminated", "reset"]
    if envs.allowed is not None:
        names.append("allowed")
    games = [{"observations": [observation.copy()]} for observation in envs.observation]
    playing = np.ones(len(games), bool)
    with actor.working() as rng:
        for _ in range(limit):
            logits = actor.logits(actor.tensor(envs.observation), envs.allowed)
            step = envs.step(or_first_allowed(draw_actions(logits, rng), envs.allowed))
            for i in np.flatnonzero(playing):
                games[i]["observations"].append(step.next_observation[i].copy())
                for name in names:
                    games[i].setdefault(name, []).append(getattr(step, name)[i])
            if watch:
                watch(step)
            playing &= ~step.reset
            if not playing.any():
                break
    return [Episode(**{name: np.array(x) for name, x in game.items()}) for game in games]

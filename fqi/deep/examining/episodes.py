"""Episodes that an actor plays for a probe, drawing its actions as it does while it learns."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from fqi.deep.allowed import or_first_allowed
from fqi.deep.examining.actors import Actor
from fqi.deep.examining.familiarity import VAE
from fqi.deep.examining.film import Film
from fqi.deep.runner.playing import draw_actions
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
def film_game(actor: Actor, vae: VAE | None) -> FilmedGame:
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

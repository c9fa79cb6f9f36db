"""Actor-critics that learn in processes of their own, each coupled elastically to a master.

    δ = (r + γ V(s') - V(s)) / σ,   L_value = mean(δ² / 2),   L_policy = -mean(w δ log π(a|s))

σ is that of `ReturnScale`, and w the importance weight of the replayed action, at most 1. At each
step, a process descends both losses, less an entropy bonus, on a batch from its replay.

Now and then each of its two networks is coupled to the master's. The weights move by a share e of
their difference, as in EASGD (Zhang et al., 2015). With a distance d between the outputs instead,

    g = ∇_local d,   e = min(strength / d, d / (2 ‖g‖²)),   local -= e g,   master += e g

To first order, the cap on e lets the two meet, and never pass each other. The master learns in no
other way, and it is the master that is evaluated.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer

from fqi import losses
from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep import processes
from fqi.deep.actions import among, draw_actions
from fqi.deep.agent import Context, RunState
from fqi.deep.agents.actor_critic import ReturnScale, anneal_lr, present_ent_wt
from fqi.deep.agents.optimizing import descend, make_optimizer
from fqi.deep.formats import SCORES, SCORES_FILE
from fqi.deep.processes import PROCESSES, Player, Report, Weights, Work, weights_of
from fqi.deep.replay import Batch, Replay
from fqi.deep.settings import Settings
from fqi.deep.step import Array, Flags
from fqi.fields import BATCH_SIZES, one_of, setting


@dataclass(frozen=True, kw_only=True)
class ElasticSettings(Settings):
    processes: int = setting(3, "that learn, each with its networks and replay", PROCESSES.integer)
    optimizer: str = setting("adam", "adam or sgd", one_of("adam", "sgd"))
    lr: float = setting(3e-4, "the learning rate", POSITIVE.number)
    ent_wt: float = setting(0.1, "the weight of the entropy bonus", NON_NEGATIVE.number)
    normalize_returns: bool = setting(True, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(True, "the learning rate and --ent-wt fall over the run", switch)
    batch_size: int = setting(64, "transitions in an update", BATCH_SIZES.integer)
    buffer_size: int = setting(2000, "transitions in each process's replay", COUNT.integer)

    coupling_period_steps: int = setting(
        8, "steps of each env between a process's couplings", Interval(1, 10**4).integer
    )
    elasticity: float = setting(
        1000.0, "the strength of a coupling; 0 is none", NON_NEGATIVE.number
    )
    distance: str = setting(
        "weights", "weights, or between the outputs: max or kl", one_of("weights", "max", "kl")
    )

    residual_gradient: bool = setting(False, "the critic also differentiates V(s')", switch)
    uncorrected_replay: bool = setting(False, "the actor uses no importance weights", switch)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size <= self.batch_size:
            raise ValueError(
                f"buffer_size ({self.buffer_size}) must exceed batch_size ({self.batch_size}), "
                "or nothing would be learned"
            )


class Networks(nn.ModuleDict):
    """`value` gives (B, 1) and `policy` logits, (B, A). They share nothing.

    `scale` turns what `value` gives into V.
    """

    def __init__(self, ctx: Context) -> None:
        super().__init__({"value": _network(ctx, 1), "policy": _network(ctx, ctx.num_actions)})
        self["scale"] = ReturnScale(ctx)


def _network(ctx: Context, outputs: int) -> nn.Module:
    """A built-in body has SELU in the place of ReLU."""
    body, width = ctx.body()
    if isinstance(ctx.plan.arch, str):
        body = nn.Sequential(*(nn.SELU() if type(x) is nn.ReLU else x for x in body.children()))
    return nn.Sequential(body, nn.Linear(width, outputs))


class Progress(NamedTuple):
    """A process's weights, with the observations and the two losses of its last batch."""

    weights: Weights
    observation: Array
    loss: dict[str, float]


def play_and_learn(ctx: Context, networks: Networks, player: Player) -> Iterator[Progress | None]:
    """A process's work. Until its first update, it has no progress to report."""
    settings, replay = ctx.settings, _replay(ctx)
    optimizer = make_optimizer(settings.optimizer, networks.parameters(), settings.lr)
    batch: Batch | None = None
    loss: dict[str, float] = {}
    while True:
        for _ in range(settings.coupling_period_steps):
            logits = among(_logits(ctx, networks, player.observation), player.allowed)
            action = draw_actions(logits, ctx.rng)
            log_policy = logits.log_softmax(-1).numpy()[np.arange(len(action)), action]
            step = player.step(action)
            replay.add(replace(step, action=np.stack([action, log_policy], axis=1)))
            if len(replay) > settings.batch_size:
                batch = replay.sample(settings.batch_size)
                loss = update(ctx, networks, optimizer, batch)
        yield None if batch is None else Progress(weights_of(networks), batch.observation, loss)


def update(
    ctx: Context, networks: Networks, optimizer: Optimizer, batch: Batch
) -> dict[str, float]:
    """A step on each network. A row of `batch.action` is a, and log π(a) as it was then."""
    settings, value = ctx.settings, networks.train()["value"]
    scale = cast(ReturnScale, networks["scale"])
    observation = ctx.tensor(batch.observation)
    taken, old_log_policy = batch.action.T
    action = ctx.tensor(taken.astype(int))

    with torch.set_grad_enabled(settings.residual_gradient):
        following = scale(value(ctx.tensor(batch.next_observation)))[:, 0]
    target = ctx.tensor(batch.reward) + ctx.tensor(batch.discount) * following
    scale.add(target)
    delta = (target - scale(value(observation))[:, 0]) / scale.unit

    logits = among(networks["policy"](observation), batch.allowed)
    advantage = delta
    if not settings.uncorrected_replay:
        log_policy = logits.log_softmax(-1).gather(-1, action[:, None])[:, 0]
        weight = (log_policy - ctx.tensor(old_log_policy)).exp().clamp(max=1)
        advantage = weight * delta

    parts = {
        "value": losses.mse(delta, torch.zeros_like(delta)).mean() / 2,
        "policy": losses.policy_gradient(logits, action, advantage).mean(),
    }
    loss = {name: part.item() for name, part in parts.items()}
    for name, number in loss.items():
        if not math.isfinite(number):  # the master would never show it, as the coupling is skipped
            raise FloatingPointError(f"loss_{name} is {number}")
        ctx.record(f"loss_{name}", number)
    bonus = present_ent_wt(ctx) * losses.entropy(logits).mean()
    anneal_lr(optimizer, ctx)
    descend(optimizer, parts["value"] + parts["policy"] - bonus)
    return loss


Distance = Callable[[Tensor, Tensor], Tensor]  # of the local outputs and the master's

_SAME = 1e-8  # a distance below which there is nothing to pull


class Coupling(NamedTuple):
    distance: float  # d, before the pull
    pull: float  # e


def largest_difference(local: Tensor, master: Tensor) -> Tensor:
    return (master - local).abs().max()


def largest_policy_difference(local: Tensor, master: Tensor) -> Tensor:
    """Of the probabilities that these logits give."""
    return largest_difference(local.softmax(-1), master.softmax(-1))


def policy_divergence(local: Tensor, master: Tensor) -> Tensor:
    """Σ p_master log(p_master / p_local) over the batch. In float32, rounding would exceed 1e-8."""
    return losses.kl_divergence(local.double(), master.double()).sum()


@torch.no_grad()
def couple_weights(local: nn.Module, master: nn.Module, strength: float) -> Coupling:
    """e is the strength, and at most the half at which they meet. d is Euclidean."""
    pairs = list(zip(local.parameters(), master.parameters(), strict=True))
    d = math.sqrt(sum((own - other).double().square().sum().item() for own, other in pairs))
    if not math.isfinite(d):
        return Coupling(d, 0.0)
    e = min(strength, 0.5)
    for own, other in pairs:
        move = e * (own - other)
        own.sub_(move)
        other.add_(move)
    return Coupling(d, e)


def couple(
    local: nn.Module, master: nn.Module, inputs: Tensor, distance: Distance, strength: float
) -> Coupling:
    """Pull the two together, unless they agree or anything is not finite."""
    with torch.no_grad():
        anchor = master(inputs)
    local.zero_grad()
    measured = distance(local(inputs), anchor)
    torch.autograd.backward(measured)
    pairs = zip(local.parameters(), master.parameters(), strict=True)
    moving = [(own, other, own.grad) for own, other in pairs if own.grad is not None]
    d = measured.item()
    square = sum(g.double().square().sum().item() for _, _, g in moving)
    if not (math.isfinite(d + square + strength) and d >= _SAME and square > 0):
        return Coupling(d, 0.0)
    e = min(strength / d, d / (2 * square))
    with torch.no_grad():
        for own, other, g in moving:
            own.sub_(e * g)
            other.add_(e * g)
    return Coupling(d, e)


# A value is no distribution, so it has no divergence.
_OUTPUT_DISTANCES: dict[str, dict[str, Distance]] = {
    "max": {"value": largest_difference, "policy": largest_policy_difference},
    "kl": {"value": largest_difference, "policy": policy_divergence},
}


class Elastic:
    """The master acts. `_local` has each process's networks, as they were at its last coupling."""

    Settings = ElasticSettings
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 8, "eval_period_steps": 100_000}
    small_defaults: ClassVar[dict[str, Any]] = {
        "lr": 3e-3,
        "elasticity": 100.0,
        "eval_period_steps": 10_000,
    }

    def __init__(self, ctx: Context) -> None:
        self._ctx, self.settings = ctx, ctx.settings
        count = ctx.settings.processes
        ctx.reserve(count * _replay(ctx).nbytes)
        self.network = self._master = Networks(ctx).to(ctx.device).eval()
        self._local = nn.ModuleList(copy.deepcopy(self._master) for _ in range(count))
        self._steps = [0] * count
        self._games: list[list[tuple[int, float]]] = [[] for _ in range(count)]  # step and score

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        logits = among(_logits(self._ctx, self._master, observations), allowed).numpy(force=True)
        return logits.argmax(axis=1) if greedy else draw_actions(logits, self._ctx.rng)

    def own_loop(self) -> Iterator[None]:
        return processes.learn_from_processes(
            self._ctx,
            Work(Networks, play_and_learn),
            receive=self._receive,
            network_for=lambda process: self._local[process],
        )

    def _receive(self, report: Report) -> None:
        process, before = report.process, self._steps[report.process]
        self._games[process] += [(before + step, score) for step, score in report.games]
        self._steps[process] += report.steps
        if report.content:
            self._couple(self._local[process], report.content)

    def _couple(self, local: Any, progress: Progress) -> None:
        ctx, settings = self._ctx, self.settings
        processes.load_weights(local, progress.weights)
        if settings.elasticity:  # running statistics have no gradient to follow
            processes.load_weights(self._master, processes.as_arrays(local.named_buffers()))
        strength = settings.lr * settings.elasticity
        for name in ("value", "policy"):
            own, master = local[name], self._master[name]
            if settings.distance == "weights":
                found = couple_weights(own, master, strength)
            else:
                # The actor's loss may be negative, which would push the two apart.
                size = abs(progress.loss[name])
                seen = ctx.tensor(progress.observation)
                distance = _OUTPUT_DISTANCES[settings.distance][name]
                found = couple(own, master, seen, distance, strength * size)
            ctx.record(f"distance_{name}", found.distance)
            ctx.record(f"pull_{name}", found.pull)

    def own_files(self, folder: Path) -> None:
        SCORES.write(folder / SCORES_FILE, self.scores())

    def scores(self) -> dict[str, Array]:
        """Each process's number of games, and after each of its steps, its last game's score."""
        scores = np.full((len(self._steps), max(self._steps)), np.nan, np.float32)
        for row, games, steps in zip(scores, self._games, self._steps, strict=True):
            finished = np.searchsorted([step for step, _ in games], np.arange(steps) + 1, "right")
            row[:steps] = np.array([np.nan, *(score for _, score in games)])[finished]
        return {"episodes": np.array([len(games) for games in self._games]), "scores": scores}

    def get_state(self) -> dict[str, Any]:
        return {
            "master": self._master.state_dict(),
            "local": self._local.state_dict(),
            "steps": self._steps,
            "games": [np.array(each) for each in self._games],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._master.load_state_dict(state["master"])
        self._local.load_state_dict(state["local"])
        self._steps = list(state["steps"])
        self._games = [[(int(step), x) for step, x in each.tolist()] for each in state["games"]]


def _replay(ctx: Context) -> Replay:
    """It takes a pair of numbers for an action. The runner never sees its context, to save it."""
    paired = Context(ctx.plan, ctx.device, ctx.rng, RunState())
    paired.action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    return Replay(paired, ctx.settings.buffer_size)


@torch.no_grad()
def _logits(ctx: Context, networks: Networks, observations: Array) -> Tensor:
    logits: Tensor = networks["policy"].eval()(ctx.tensor(observations))
    return logits

"""What the actor-critics share: the network, the scale of returns, the loss and imitation.

    loss = the agent's own terms - ent_wt mean(H(π))

With demonstrations, an update is now and then followed by a separate step on -log π(a) of their
actions.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fqi import losses
from fqi.checks import FRACTION
from fqi.deep.agent import Context
from fqi.deep.agents.optimizing import clip
from fqi.deep.settings import Settings, as_input
from fqi.deep.step import Array, Step
from fqi.deep.trajectories import Trajectories, read_trajectories, trajectories_file
from fqi.fields import BATCH_SIZES, STEPS, setting
from fqi.learning.networks import StateLinear

_LAST_ENT_WT = 0.003  # as a share of the first, with `anneal`


class ActorCritic(nn.Module):
    """From observations to logits, (B, A), and values, (B,).

    On images the two share a body. In a small one, the critic's gradient would drown the actor's.
    An actor that learns under masks is given their mean, for wherever it has no mask.
    """

    def __init__(self, ctx: Context, *, mean_mask: float | None = None) -> None:
        super().__init__()
        self._mean_mask = mean_mask
        self.body, width = ctx.body()
        self.critic_body = None if ctx.has_images else ctx.body()[0]
        self.actor = nn.Linear(width, ctx.num_actions)
        self.critic = nn.Linear(width, 1)
        self.scale = ReturnScale(ctx)

        # A user's body keeps the weights that it came with.
        built_in = self.modules() if isinstance(ctx.plan.arch, str) else (self.actor, self.critic)
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1}
        for layer in built_in:
            if isinstance(layer, StateLinear):
                # Smaller weights would soon be lost beside the bias, and all states look alike.
                nn.init.normal_(layer.weight)
                nn.init.zeros_(layer.bias)
            elif isinstance(layer, nn.Linear | nn.Conv2d):
                _make_orthogonal(layer, gains.get(layer, math.sqrt(2)))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        logits, outputs = self.heads(observations, self.body(observations), self._mean_mask)
        return logits, self.scale(outputs)

    def heads(
        self, observations: Tensor, features: Tensor, mask: Tensor | float | None
    ) -> tuple[Tensor, Tensor]:
        """From the body's features. The mask is the actor's alone, and `scale` is still to come."""
        for_critic = features if self.critic_body is None else self.critic_body(observations)
        for_actor = features if mask is None else mask * features
        return self.actor(for_actor), self.critic(for_critic)[:, 0]

    def clip(self, max_grad_norm: float, *, with_actor: Iterable[Tensor] = ()) -> None:
        """A critic with its own body is clipped apart, or it would shrink the actor's step."""
        actor = [*self.body.parameters(), *self.actor.parameters(), *with_actor]
        if self.critic_body is None:
            clip([*actor, *self.critic.parameters()], max_grad_norm)
        else:
            clip(actor, max_grad_norm)
            clip([*self.critic_body.parameters(), *self.critic.parameters()], max_grad_norm)


@torch.no_grad()
def _make_orthogonal(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    """Drawn in a plain tensor, as torch cannot draw it into one with channels last."""
    layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
    if layer.bias is not None:
        layer.bias.zero_()


class ReturnScale(nn.Module):
    """V = μ + σ v, where μ and σ are the mean and the deviation of all the returns so far.

    With errors measured in σ, the scale of the rewards does not matter. Without
    `normalize_returns`, V = v and the unit is 1, and a checkpoint holds nothing of this.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        self._normalizes = ctx.settings.normalize_returns
        if self._normalizes:
            self.register_buffer("count", torch.tensor(0))  # of batches
            self.register_buffer("mean", torch.tensor(0.0))
            self.register_buffer("variance", torch.tensor(0.0))

    @property
    def is_measured(self) -> bool:
        return not self._normalizes or bool(self.variance > 0)

    @property
    def unit(self) -> Tensor | float:
        """σ, or 1 while all returns are the same."""
        if not self._normalizes:
            return 1.0
        return torch.where(self.variance > 0, self.variance.sqrt(), 1)

    def forward(self, outputs: Tensor) -> Tensor:
        return self.mean + self.variance.sqrt() * outputs if self._normalizes else outputs

    @torch.no_grad()
    def add(self, returns: Tensor) -> None:
        if not self._normalizes:
            return
        self.count += 1
        share = 1 / self.count
        shift = returns.mean() - self.mean
        self.mean += share * shift
        old = self.variance + share * shift.square()
        self.variance.copy_((1 - share) * old + share * returns.var(correction=0))


def present_ent_wt(ctx: Context) -> float:
    """With `anneal` it falls geometrically, and so spends as long at each order of magnitude."""
    return float(ctx.settings.ent_wt * _LAST_ENT_WT ** _annealed_share(ctx))


def anneal_lr(optimizer: Optimizer, ctx: Context) -> None:
    """With `anneal` it falls in a straight line, to 0 at the end of the run."""
    optimizer.param_groups[0]["lr"] = ctx.settings.lr * (1 - _annealed_share(ctx))


def _annealed_share(ctx: Context) -> float:
    return min(1.0, ctx.env_steps / ctx.settings.steps) if ctx.settings.anneal else 0.0


def bootstrap_where_cut(
    next_value: Array, steps: Sequence[Step], value: Callable[[Array], Array]
) -> None:
    """Put the value of each truncated episode's last observation into `next_value`, (T, P)."""
    for t, step in enumerate(steps):
        if step.truncated.any():
            next_value[t, step.truncated] = value(step.next_observation[step.truncated])


def logged_loss(
    ctx: Context,
    terms: Mapping[str, Tensor],
    logits: Tensor,
    *,
    ent_wt: float,
    advantage: Tensor,
    values: Tensor,
    returns: Tensor,
) -> Tensor:
    """The sum of the `terms` and of -ent_wt mean(H(π))."""
    entropy = losses.entropy(logits).mean()
    terms = {**terms, "loss_entropy": -ent_wt * entropy}
    total = torch.stack(list(terms.values())).sum()
    more = {"entropy": entropy, "advantage": advantage, "values": values, "batch_rewards": returns}
    for name, value in {**terms, "loss_total": total, **more}.items():
        ctx.record(name, value.detach().mean())
    return total


DEMONSTRATIONS = "a file of trajectories to imitate"

_DEMO = "--demonstrations", lambda settings: settings.demonstrations is not None


@dataclass(frozen=True, kw_only=True)
class ImitationSettings(Settings):
    demonstrations: Any = as_input(setting(None, DEMONSTRATIONS), resolve=trajectories_file)
    demo_batch_size: int = setting(
        16, "actions in an imitation step", BATCH_SIZES.integer, only_with=_DEMO
    )
    demo_prob: float = setting(
        0.5, "the chance of such a step at each update", FRACTION.number, only_with=_DEMO
    )
    demo_steps: int = setting(50_000, "steps for which that holds", STEPS.integer, only_with=_DEMO)
    demo_late_prob: float = setting(0.01, "the chance after them", FRACTION.number, only_with=_DEMO)


def read_demonstrations(ctx: Context) -> Trajectories | None:
    file = ctx.plan.inputs.get("demonstrations")
    return read_trajectories(file, ctx.plan.problem) if file else None


def imitation_loss(network: nn.Module, demos: Trajectories | None, ctx: Context) -> Tensor | None:
    """The loss of an actor-critic on a batch, if chance says that such a step is due."""
    settings = ctx.settings
    chance = settings.demo_prob if ctx.env_steps <= settings.demo_steps else settings.demo_late_prob
    if not demos or ctx.rng.random() >= chance:
        return None
    observation, action = map(ctx.tensor, demos.sample(settings.demo_batch_size, ctx.rng))
    logits, _ = network(observation)
    loss = losses.policy_gradient(logits, action, torch.ones_like(action)).mean()
    ctx.record("demo_loss", loss)
    return loss

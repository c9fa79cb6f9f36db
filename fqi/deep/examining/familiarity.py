"""How familiar a state is: its ELBO under a small variational autoencoder of a set of states.

    ELBO(s) = E_q(z|s) log p(x | z) - KL(q(z | s) ‖ N(0, I)) ≤ log p(x)

x is the newest frame of s. p is categorical over numbered states, and otherwise Gaussian.
"""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi import losses
from fqi.deep.bodies import make_body
from fqi.deep.examining.actors import Actor
from fqi.deep.examining.state_sets import StateSet
from fqi.deep.frames import Decoder, newest_frames

_LATENTS, _DRAWS, _LR = 16, 4, 1e-3
_SAMPLE, _LEAST_SPREAD = 1000, 0.02  # with no floor, a constant pixel has an infinite density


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
        vae = VAE(actor, states.sample(_SAMPLE)).to(actor.device)
        states.fit(vae, lambda observations: -vae(observations), epochs=epochs, lr=_LR)
    return vae

"""What a model of observations predicts, and the network that puts it out.

A frame is the newest image of an observation, (H, W, C). Anything else is a row, (D,): a state's
number becomes one-hot. Bytes are scaled from their bounds to [0, 1].
"""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi.deep.bodies import Scale
from fqi.deep.envs.problems import Problem

_HIDDEN, _CHANNELS = 128, (16, 16, 8)  # each of the latter doubles an image's sides


def newest_frames(observations: Tensor, problem: Problem) -> Tensor:
    """A batch of frames, as floats."""
    if isinstance(space := problem.observation_space, spaces.Discrete):
        return nn.functional.one_hot(observations.long(), int(space.n)).float()
    observations = Scale(problem).to(observations.device).forward(observations)
    if not problem.has_images:
        frames = observations.reshape(len(observations), -1)
    elif problem.stack or observations.ndim == 5:
        frames = observations[:, -1].reshape(len(observations), *observations.shape[2:4], -1)
    elif problem.has_stacks:  # of colours, for all we know
        frames = observations.movedim(1, -1)
    else:
        frames = observations.reshape(*observations.shape[:3], -1)
    return frames


def frame_shape(problem: Problem) -> tuple[int, ...]:
    blank = torch.zeros(1, *(problem.observation_space.shape or ()))
    return tuple(newest_frames(blank, problem).shape[1:])


class Decoder(nn.Module):
    """From (B, inputs) to a batch of frames, or of images with another number of `channels`."""

    def __init__(self, inputs: int, problem: Problem, *, channels: int | None = None) -> None:
        super().__init__()
        self._shape = shape = frame_shape(problem)
        layers: list[nn.Module] = [nn.Linear(inputs, _HIDDEN), nn.ReLU()]
        if problem.has_images:
            coarse = _CHANNELS[0], *(math.ceil(side / 2 ** len(_CHANNELS)) for side in shape[:2])
            layers += [nn.Linear(_HIDDEN, math.prod(coarse)), nn.Unflatten(1, coarse)]
            for before, after in zip(
                _CHANNELS, [*_CHANNELS[1:], channels or shape[2]], strict=True
            ):
                layers += [nn.ReLU(), nn.ConvTranspose2d(before, after, 4, stride=2, padding=1)]
        else:
            layers.append(nn.Linear(_HIDDEN, shape[0]))
        self.layers = nn.Sequential(*layers)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.layers(input)
        if output.ndim == 2:
            return output
        return output[:, :, : self._shape[0], : self._shape[1]].movedim(1, -1)

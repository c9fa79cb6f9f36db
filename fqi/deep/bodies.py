"""The layers between observations and an agent's heads.

What a model of observations predicts, and the network that puts it out.

A frame is the newest image of an observation, (H, W, C). Anything else is a row, (D,): a state's
number becomes one-hot. Bytes are scaled from their bounds to [0, 1].
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi.deep.envs.problems import Problem
from fqi.deep.envs.vector import Translation
from fqi.learning.networks import NatureConvolutions, StateLinear
from fqi.registry import Part, Registry
from fqi.widths import check_arch_name, check_size, parse_widths

Linear = Callable[[int, int], nn.Module]
Arch = str | Part  # "cnn", widths, or a user's module

_BODIES = Registry("arch", "fqi.bodies", {})
_CNN_WIDTH = 512


def resolve_arch(wanted: object) -> Arch:
    if isinstance(wanted, str):
        name = wanted.strip()
        if name == "cnn":
            return name
        if hidden := parse_widths(name):
            return "x".join(map(str, hidden))
        check_arch_name(name, ["cnn"], _BODIES)
    return _BODIES.resolve(wanted)


def make_body(arch: Arch, problem: Problem, linear: Linear) -> tuple[nn.Module, int]:
    """A module from a batch of observations to (B, F) features, and F."""
    space = problem.observation_space
    if isinstance(arch, Part):
        return _users_body(arch, problem)
    layers: list[nn.Module]
    if arch == "cnn":
        if not problem.has_images:
            raise ValueError(f"arch 'cnn' needs images of bytes, at least 36 x 36, not {space}")
        first = _Convolutions(problem)
        layers, widths = [first], [first.out_features, _CNN_WIDTH]
    elif isinstance(space, spaces.Discrete):
        widths = [int(space.n), *(parse_widths(arch) or ())]
        check_size(arch, widths)
        layers = [StateLinear(widths.pop(0), widths[0]), nn.ReLU()]
    else:
        layers, widths = (
            [Flat(problem)],
            [math.prod(space.shape or ()), *(parse_widths(arch) or ())],
        )
    check_size(arch, widths)
    for inputs, outputs in pairwise(widths):
        layers += [linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers), widths[-1]


def make_row_body(arch: Arch, problem: Problem, size: int) -> tuple[nn.Module, int]:
    """The same for rows of floats that an agent puts together, such as a state and an action."""
    rows = spaces.Box(-np.inf, np.inf, (size,))
    as_they_are = Translation(rows, problem.action_space)
    problem = replace(problem, observation_space=rows, translation=as_they_are)
    return make_body(arch, problem, nn.Linear)


class Scale(nn.Module):
    """Observations as floats, with each byte's bounds at 0 and `top`.

    The bounds come from the environment, so a checkpoint does not hold them.
    """

    low: Tensor
    width: Tensor

    def __init__(self, problem: Problem, top: int = 1) -> None:
        super().__init__()
        low, width = problem.byte_ranges()
        self.changes_values = bool(low.any() or (width != top).any())
        self.register_buffer("low", torch.tensor(low, dtype=torch.float32), persistent=False)
        self.register_buffer("width", torch.tensor(width, dtype=torch.float32) / top, False)

    def forward(self, observations: Tensor) -> Tensor:
        floats = observations.float()
        return (floats - self.low) / self.width if self.changes_values else floats


class Flat(Scale):
    """Any array as a row of floats."""

    def forward(self, observations: Tensor) -> Tensor:
        return super().forward(observations).reshape(len(observations), -1)


class _Convolutions(NatureConvolutions):
    """On images of any bounds."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.observation_space.shape or (), stacked=problem.has_stacks)
        scale = Scale(problem, top=255)
        self._stretch = scale if scale.changes_values else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(self._stretch(images))


def _users_body(part: Part, problem: Problem) -> tuple[nn.Module, int]:
    space = problem.observation_space
    body = part.source if isinstance(part.source, nn.Module) else part.call(space)
    try:
        if not isinstance(body, nn.Module):
            raise ValueError(f"it returned {type(body).__name__}, not an nn.Module")
        body = copy.deepcopy(body)  # another network, or another run, may get the same module
        blank = as_tensor(np.zeros((2, *(space.shape or ())), space.dtype), torch.device("cpu"))
        with torch.no_grad():
            features = body.eval()(blank)
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            raise ValueError("it must map a batch of observations to a tensor of shape (B, F)")
    except Exception as error:
        raise part.failure(error) from error
    return body.train(), features.shape[1]


def as_tensor(values: object, device: torch.device) -> Tensor:
    """Floats become float32.

    CUDA has read pageable memory by the time that `to` returns. Apple's MPS may read it later,
    when a temporary array is gone, so there the copy has to block.
    """
    array = np.asarray(values)
    array = np.require(array, np.float32 if array.dtype.kind == "f" else None, ("C", "W"))
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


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

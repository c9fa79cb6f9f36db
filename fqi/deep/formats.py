"""The .npz files of deep runs and probes: the version and arrays of each. See docs/formats.md."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fqi.checks import check_version
from fqi.deep.step import Array
from fqi.mdp.archive import open_archive, write_archive

GAINS_FILE = "gains.npz"  # in the folder of a td-lambda run
SCORES_FILE = "scores.npz"  # in the folder of an elastic run

# Two axes of the probes' arrays: steps from a sample to its neighbours, and kinds of return.
OFFSETS = np.arange(-30, 31)
TARGETS = ("td", "lambda", "mc")


@dataclass(frozen=True)
class Format:
    """A kind of file, with the arrays that it must hold and those that it may."""

    version: int
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def write(self, path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
        write_archive(path, {**arrays, "format_version": self.version})

    def read(self, file: Path | BinaryIO, *also_required: str) -> dict[str, Array]:
        """A file that states no version has version 1. An array that is not named stays unread."""
        required = (*self.required, *also_required)
        with open_archive(file) as archive:
            if "format_version" in archive.names:
                stated = archive.read(["format_version"])["format_version"]
                check_version(stated.item() if stated.size == 1 else stated, self.version)
            if missing := [name for name in required if name not in archive.names]:
                raise ValueError(f"it lacks the arrays {', '.join(missing)}")
            present = [name for name in self.optional if name in archive.names]
            return archive.read([*required, *present])


TRAJECTORIES = Format(version=1, required=("observations", "actions", "lengths"))
SCORES = Format(version=1, required=("episodes", "scores"))
GAINS = Format(
    version=1,
    required=(
        *("updates", "drift_sum", "drift_count"),
        *("near_gain", "near_loss", "near_returns", "near_reward_distance"),
        *("other_gain", "other_loss", "other_returns", "other_reward_distance"),
    ),
)
GRADIENTS = Format(
    version=1,
    required=(
        *("objective", "anchors", "zero_gradients"),
        *("offset_cosine", "whole_cosine", "whole_histogram"),
    ),
    optional=("features", "partner_cosine", "partner_distance"),
)

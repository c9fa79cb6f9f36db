"""The layer's .npz files, each with its version and its arrays. docs/formats.md describes them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fqi.checks import check_version
from fqi.deep.step import Array
from fqi.mdp.archive import open_archive, write_archive

GAINS_FILE, SCORES_FILE = "gains.npz", "scores.npz"  # in the folders of td-lambda and elastic


@dataclass(frozen=True)
class Format:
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
            return archive.read([*required, *(x for x in self.optional if x in archive.names)])


TRAJECTORIES = Format(1, ("observations", "actions", "lengths"))
SCORES = Format(1, ("episodes", "scores"))
GAINS = Format(
    1,
    (
        *("updates", "drift_sum", "drift_count"),
        *("near_gain", "near_loss", "near_returns", "near_reward_distance"),
        *("other_gain", "other_loss", "other_returns", "other_reward_distance"),
    ),
)
GRADIENTS = Format(
    1,
    ("objective", "anchors", "offset_cosine", "whole_cosine", "whole_histogram", "zero_gradients"),
    ("features", "partner_cosine", "partner_distance"),
)

"""The start of a game as a GIF."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from fqi.deep.step import Environments, Step
from fqi.files import SIGNATURE, replacing

_MAX_FRAMES, _MAX_PIXELS = 2000, 4 * 10**8


class Film:
    """Takes a frame after each step of the first game, while the frames fit in memory."""

    def __init__(self, envs: Environments) -> None:
        self._envs, self._is_over = envs, False
        self.frames: list[Image.Image] = []
        self._take()

    def add(self, step: Step) -> None:
        width, height = self.frames[0].size
        is_full = len(self.frames) >= min(_MAX_FRAMES, _MAX_PIXELS // (width * height))
        self._is_over = self._is_over or is_full or bool(step.reset[0])
        if not self._is_over:
            self._take()

    def write(self, path: Path) -> None:
        write_gif(self.frames, path, self._envs.steps_per_second)

    def _take(self) -> None:
        self.frames.append(Image.fromarray(self._envs.render()).quantize())


def write_gif(frames: Iterable[Image.Image], path: Path, per_second: float) -> None:
    first, *rest = frames
    milliseconds = max(20, 1000 / per_second)  # viewers slow down any faster
    with replacing(path) as file:
        first.save(
            file,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=milliseconds,
            loop=0,
            comment=SIGNATURE,
        )

"""What one update does to the loss of other samples, and how far values move between visits.

    gain = loss before the update - loss after it,   drift = V at a step's last visit - V now

A gain below 0 is interference. K is the number of measurements, and B of samples in a batch.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fqi.deep.agent import Context
from fqi.deep.formats import GAINS, GAINS_FILE
from fqi.deep.probes.experts import OFFSETS, Buffer
from fqi.deep.step import Array, Flags
from fqi.files import reading
from fqi.mdp.archive import MAX_UNPACKED_BYTES

TARGETS = ("td", "lambda", "mc")
DRIFT_BINS = 256  # on [-1, 1]; the outer two also take what lies beyond

_OTHERS = 32


class Gains:
    """The probes of a run. `visited` starts as each step's present value, (T,)."""

    def __init__(
        self,
        ctx: Context,
        buffer: Buffer,
        values: Callable[[Array], Array],
        loss: Callable[[Tensor, Tensor], Tensor],
        visited: Array,
    ) -> None:
        self._ctx, self._buffer, self._values, self._loss = ctx, buffer, values, loss
        self._visited, self._distances = visited, buffer.reward_distances()
        self._drift = np.zeros((2, DRIFT_BINS))
        self._rng = np.random.default_rng(ctx.rng.integers(2**63))  # so probing changes no batch
        self._measured: list[dict[str, Any]] = []
        self._saved = 0
        if ctx._folder and ctx.env_steps and (path := ctx._folder / GAINS_FILE).exists():
            with reading(path):
                saved = GAINS.read(path)
            kept = np.flatnonzero(saved["updates"] <= ctx.env_steps)
            self._measured = [{name: x[k] for name, x in saved.items()} for k in kept]

    def note_drift(self, batch: Array, values: Array) -> None:
        if not np.isfinite(values).all():
            raise FloatingPointError("a value is not finite")
        drift = self._visited[batch].astype(float) - values
        bins = ((drift + 1) * DRIFT_BINS / 2).clip(0, DRIFT_BINS - 1).astype(int)
        self._drift[0] += np.bincount(bins, drift, DRIFT_BINS)
        self._drift[1] += np.bincount(bins, None, DRIFT_BINS)
        self._visited[batch] = values
        self._ctx.record("drift", np.abs(drift).mean())

    @contextmanager
    def watching(self, batch: Array, targets: Mapping[str, Array]) -> Iterator[None]:
        """Measure the update within the block, if it is its turn. `targets` has each (T,)."""
        period = self._ctx.settings.probe_period_updates
        if not period or self._ctx.env_steps % period:
            yield
            return
        others = self._rng.integers(len(self._buffer), size=_OTHERS)
        groups = {
            "near": self._buffer.neighbours(batch),
            "other": (others, ~np.isin(others, batch)),
        }
        before = {name: self._losses(steps, targets) for name, (steps, _) in groups.items()}
        yield
        found: dict[str, Any] = {"updates": self._ctx.env_steps}
        found |= dict(zip(("drift_sum", "drift_count"), self._drift, strict=True))
        for name, (steps, counts) in groups.items():
            after = self._losses(steps, targets)
            arrays = {"gain": (before[name] - after).numpy(), "loss": after.numpy()}
            arrays |= {"returns": targets["mc"][steps], "reward_distance": self._distances[steps]}
            found |= {f"{name}_{kind}": _masked(x, counts) for kind, x in arrays.items()}
        self._drift = np.zeros_like(self._drift)
        self._measured.append(found)
        self._record(found)

    def arrays(self) -> dict[str, Array]:
        """Every measurement so far, along the first axis. See docs/formats.md."""
        names = self._measured[0] if self._measured else ()
        return {name: np.array([each[name] for each in self._measured]) for name in names}

    def save(self, folder: Path) -> None:
        if len(self._measured) > self._saved:
            GAINS.write(folder / GAINS_FILE, self.arrays())
            self._saved = len(self._measured)

    def _losses(self, steps: Array, targets: Mapping[str, Array]) -> Tensor:
        """Against each kind of target, (3, ...), in float64 as a gain is a small difference."""
        distinct, place = np.unique(steps, return_inverse=True)
        values = self._buffer.apply(self._values, distinct)[place].reshape(steps.shape)
        wanted = torch.from_numpy(np.stack([targets[name][steps] for name in TARGETS]))
        return self._loss(torch.from_numpy(values).double().expand_as(wanted), wanted)

    def _record(self, found: Mapping[str, Any]) -> None:
        near, others = (found[f"{x}_gain"][TARGETS.index("lambda")] for x in ("near", "other"))
        parts = {"batch": near[:, OFFSETS == 0], "near": near[:, OFFSETS != 0], "other": others}
        for name, gain in parts.items():
            if (known := gain[np.isfinite(gain)]).size:
                self._ctx.record(f"gain_{name}", known.mean(dtype=float), n=1)


def check_size(settings: Any) -> None:
    """Refuse now the measurements that would not fit in their file at the end."""
    period = settings.probe_period_updates
    samples = settings.batch_size * len(OFFSETS) + _OTHERS
    each = 4 * (2 * len(TARGETS) + 2) * samples + 8 * (2 * DRIFT_BINS + 1)
    if period and (size := settings.steps // period * each) > 0.99 * MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{GAINS_FILE} would take {size / 1e9:,.1f} GB, and the limit is "
            f"{MAX_UNPACKED_BYTES / 1e9:.1f} GB; raise --probe-period-updates"
        )


def _masked(values: Array, counts: Flags) -> Array:
    with np.errstate(over="ignore"):
        return np.where(counts, values, np.nan).astype(np.float32)

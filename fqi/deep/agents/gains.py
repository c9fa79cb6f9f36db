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
from fqi.deep.experts import Buffer
from fqi.deep.formats import GAINS, GAINS_FILE, OFFSETS, TARGETS
from fqi.deep.step import Array, Flags
from fqi.files import reading
from fqi.mdp.archive import MAX_UNPACKED_BYTES

DRIFT_BINS = 256  # on [-1, 1]; the outer two also take what lies beyond

_OTHERS = 32  # random steps in each measurement, beside the batch's neighbours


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
        self._ctx = ctx
        self._buffer = buffer
        self._values = values
        self._loss = loss
        self._visited = visited
        self._distances = buffer.reward_distances()
        self._drift_sum = np.zeros(DRIFT_BINS)
        self._drift_count = np.zeros(DRIFT_BINS)
        self._rng = np.random.default_rng(ctx.rng.integers(2**63))  # so probing changes no batch
        self._measured: list[dict[str, Any]] = []
        self._saved = 0
        if ctx.folder and ctx.env_steps and (path := ctx.folder / GAINS_FILE).exists():
            with reading(path):
                saved = GAINS.read(path)
            kept = np.flatnonzero(saved["updates"] <= ctx.env_steps)
            self._measured = [{name: x[k] for name, x in saved.items()} for k in kept]

    def note_drift(self, batch: Array, values: Array) -> None:
        """Take in the values that an update is about to correct."""
        if not np.isfinite(values).all():
            raise FloatingPointError("a value is not finite")
        drift = self._visited[batch].astype(float) - values
        bins = ((drift + 1) * DRIFT_BINS / 2).clip(0, DRIFT_BINS - 1).astype(int)
        self._drift_sum += np.bincount(bins, weights=drift, minlength=DRIFT_BINS)
        self._drift_count += np.bincount(bins, minlength=DRIFT_BINS)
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
        groups = {  # the steps of each, and which of them count
            "near": self._buffer.neighbours(batch),
            "other": (others, ~np.isin(others, batch)),
        }
        before = {name: self._losses(steps, targets) for name, (steps, _) in groups.items()}
        yield
        found: dict[str, Any] = {
            "updates": self._ctx.env_steps,
            "drift_sum": self._drift_sum,
            "drift_count": self._drift_count,
        }
        for name, (steps, counts) in groups.items():
            after = self._losses(steps, targets)
            found[f"{name}_gain"] = _masked((before[name] - after).numpy(), counts)
            found[f"{name}_loss"] = _masked(after.numpy(), counts)
            found[f"{name}_returns"] = _masked(targets["mc"][steps], counts)
            found[f"{name}_reward_distance"] = _masked(self._distances[steps], counts)
        self._drift_sum = np.zeros(DRIFT_BINS)
        self._drift_count = np.zeros(DRIFT_BINS)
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
        near = found["near_gain"][TARGETS.index("lambda")]
        others = found["other_gain"][TARGETS.index("lambda")]
        parts = {"batch": near[:, OFFSETS == 0], "near": near[:, OFFSETS != 0], "other": others}
        for name, gain in parts.items():
            known = gain[np.isfinite(gain)]
            if known.size:
                self._ctx.record(f"gain_{name}", known.mean(dtype=float), n=1)


def check_size(settings: Any) -> None:
    """Refuse now the measurements that would not fit in their file at the end."""
    period = settings.probe_period_updates
    if not period:
        return
    samples = settings.batch_size * len(OFFSETS) + _OTHERS
    float32s = (2 * len(TARGETS) + 2) * samples  # gains and losses; returns and distances
    float64s = 2 * DRIFT_BINS + 1
    size = settings.steps // period * (4 * float32s + 8 * float64s)
    if size > 0.99 * MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{GAINS_FILE} would take {size / 1e9:,.1f} GB, and the limit is "
            f"{MAX_UNPACKED_BYTES / 1e9:.1f} GB; raise --probe-period-updates"
        )


def _masked(values: Array, counts: Flags) -> Array:
    with np.errstate(over="ignore"):
        return np.where(counts, values, np.nan).astype(np.float32)

"""An MDP from a .npz file: in the format that `MDP.save` writes, or in BRIDGE's."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fqi.checks import check_version, unknown_name
from fqi.mdp.archive import Archive, open_archive
from fqi.mdp.record import FORMAT_VERSION, MDP
from fqi.mdp.transitions import check_size

_REQUIRED = ("state", "action", "next_state", "prob", "reward")
_SCALARS = ("horizon", "discount", "format_version")
_OPTIONAL = (*_SCALARS, "initial", "features", "state_names", "action_names", "grid_shape")
_BRIDGE = ("transitions", "rewards")


def read_npz(path: Path) -> MDP:
    """Load an MDP. An array called `transitions` marks BRIDGE's format."""
    with open_archive(path) as archive:
        is_bridge = "transitions" in archive.names and "prob" not in archive.names
        arrays = _read_known(archive, _BRIDGE if is_bridge else _REQUIRED)
    return MDP(**(_from_bridge(**arrays) if is_bridge else arrays))


def _read_known(archive: Archive, required: tuple[str, ...]) -> dict[str, Any]:
    known = (*required, *_OPTIONAL)
    arrays: dict[str, Any] = archive.read([name for name in archive.names if name in known])
    arrays |= {name: arrays[name].item() for name in _SCALARS if np.size(arrays.get(name, ())) == 1}
    check_version(arrays.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if missing := [name for name in required if name not in arrays]:
        advice = "; for matrices P and R, use fqi.MDP.from_arrays" * ("P" in archive.names)
        raise ValueError(f"it lacks the arrays {', '.join(missing)}{advice}")
    for name in archive.names:
        if name not in known:
            # A misspelt `initial` or `features` would otherwise change the MDP in silence.
            warnings.warn(f"ignoring {unknown_name('array', name, known)}", stacklevel=2)
    return arrays


def _from_bridge(transitions: Any, rewards: Any, **options: Any) -> dict[str, Any]:
    """BRIDGE lists the one successor of each pair, and starts in state 0."""
    if transitions.ndim != 2 or not transitions.size or transitions.shape != rewards.shape:
        raise ValueError(
            "transitions and rewards must both have shape (states, actions), as in BRIDGE, "
            f"not {transitions.shape} and {rewards.shape}"
        )
    check_size("pairs", transitions.size)
    state, action = np.indices(transitions.shape, dtype=np.int32).reshape(2, -1)
    listed = (state, action, transitions.ravel(), np.ones(transitions.size), rewards)
    start = np.arange(len(transitions)) == 0
    return dict(zip(_REQUIRED, listed, strict=True), initial=start) | options

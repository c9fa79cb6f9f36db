"""The one way in for an MDP, whatever its source."""

import os
from collections.abc import Callable
from pathlib import Path

from fqi.envs.origin import reading
from fqi.envs.suite import ENVIRONMENTS
from fqi.mdp import MDP, read_npz

Source = MDP | str | os.PathLike[str] | Callable[[], MDP]

_READERS = {".npz": read_npz}


def load_mdp(source: Source, discount: float | None = None, horizon: int | None = None) -> MDP:
    """Load a suite environment, a .npz file, or what a function makes ("my.py:make").

    `discount` and `horizon` take the place of the MDP's own. The defaults are 0.95 and 100.
    """
    if isinstance(source, MDP):
        mdp = source
    elif path := source_file(source):
        with reading(path):
            mdp = _READERS[path.suffix.lower()](path)
    else:
        part = ENVIRONMENTS.resolve(source)
        mdp = part.call()
        if not isinstance(mdp, MDP):
            raise ValueError(f"env {part.name!r} returned {type(mdp).__name__}, not an fqi.MDP")
    return mdp.replace(discount=discount, horizon=horizon)


def source_file(source: Source) -> Path | None:
    """The data file that `source` names, if it names one."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.suffix.lower() in _READERS:
        return path
    looks_like_a_file = path.suffix[1:].isalpha() and path.suffix != ".py" and ":" not in path.name
    if looks_like_a_file or not isinstance(source, str):
        raise ValueError(f"{path}: an MDP file must be {' or '.join(_READERS)}")
    return None

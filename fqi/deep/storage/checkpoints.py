"""Checkpoint files: written whole or not at all, and read without running any code."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from fqi.checks import check_version
from fqi.deep.storage.finding import is_whole
from fqi.deep.storage.migrating import from_version_1
from fqi.envs.origin import reading
from fqi.files import expand_home, replacing

FORMAT_VERSION = 2

_FIELDS = {"agent": str, "settings": dict, "objects": list, "env_steps": int, "state": dict}
_ARRAY = "numpy.ndarray"  # the one key of a dict that stands for an array
_DAMAGED = "it is damaged, or not a checkpoint"
_PLAIN = (type(None), bool, int, float, str, bytes)


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    packed = pack({"format_version": FORMAT_VERSION, **content})
    with replacing(path) as file:
        try:
            torch.save(packed, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: str | os.PathLike[str], data: bytes | None = None) -> dict[str, Any]:
    """`data` is the file's content, if it has been read already."""
    where = expand_home(path)
    with reading(path), where.open("rb") if data is None else io.BytesIO(data) as file:
        content = _load(file)
        content = content if isinstance(content, dict) else {}
        version = content.get("format_version", 1)
        check_version(version, FORMAT_VERSION)
        if not all(isinstance(content.get(name), kind) for name, kind in _FIELDS.items()):
            raise ValueError("it is a torch file, but not one of fqi's checkpoints")
        if version == 1:
            content = from_version_1(content)
        return unpack(content)  # type: ignore[no-any-return]


def pack(value: Any) -> Any:
    """What torch loads with weights_only. Anything that it would not load is refused now."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(np.require(value, requirements=("C", "W")))}
    if isinstance(value, Mapping):
        return {pack(key): pack(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    raise ValueError(
        f"a checkpoint cannot hold a {type(value).__name__}: get_state must return tensors, "
        "arrays, numbers and text, in dicts, lists and tuples"
    )


def is_finite(state: Any) -> bool:
    """Whether no number in an agent's state is nan or infinite."""
    if isinstance(state, Mapping | list | tuple):
        return all(map(is_finite, state.values() if isinstance(state, Mapping) else state))
    if isinstance(state, torch.Tensor):
        return bool(state.isfinite().all())
    return not isinstance(state, float | np.floating | np.ndarray) or bool(np.isfinite(state).all())


def unpack(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get(_ARRAY), torch.Tensor):
            return value[_ARRAY].numpy()
        return {key: unpack(x) for key, x in value.items()}
    return type(value)(map(unpack, value)) if type(value) in (list, tuple) else value


def _load(file: BinaryIO) -> Any:
    if not is_whole(file):
        raise ValueError(_DAMAGED)
    try:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds Python objects, so it is not one of fqi's checkpoints") from None
    except Exception:  # damage shows as nearly any kind
        raise ValueError(_DAMAGED) from None

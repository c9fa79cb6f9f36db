"""A task packed for another machine, with its large pieces apart so that they travel once."""

import hashlib
import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fqi.mdp import MDP
from fqi.sweep.tasks import Task

_LARGE_BYTES = 2**16


@dataclass(frozen=True)
class Parcel:
    """A pickled task, and the digests of its large pieces."""

    pickled: bytes
    digests: list[str]

    def open(self, pieces: Mapping[str, bytes]) -> Task:
        """Unpack the task."""
        loaded = {digest: pickle.loads(pieces[digest]) for digest in self.digests}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, digest: str) -> Any:
                return loaded[digest]

        return Unpickler(io.BytesIO(self.pickled)).load()  # type: ignore[no-any-return]


class Packer:
    """Packs a sweep's tasks. `pieces` has each MDP, large array and file once, by its digest."""

    def __init__(self) -> None:
        self.pieces: dict[str, bytes] = {}
        self._seen: dict[int, tuple[object, str]] = {}  # holding an object keeps its id its own

    def pack(self, task: Task) -> Parcel:
        digests: dict[str, None] = {}
        digest_of = self._digest_of

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> str | None:
                if _is_large(thing):
                    digests[digest := digest_of(thing)] = None
                    return digest
                return None

        Pickler(buffer := io.BytesIO()).dump(task)
        return Parcel(buffer.getvalue(), list(digests))

    def _digest_of(self, thing: object) -> str:
        if id(thing) not in self._seen:
            piece = pickle.dumps(thing)
            digest = hashlib.sha256(piece).hexdigest()
            self.pieces[digest], self._seen[id(thing)] = piece, (thing, digest)
        return self._seen[id(thing)][1]


def _is_large(thing: object) -> bool:
    if isinstance(thing, bytes):
        return len(thing) > _LARGE_BYTES
    return isinstance(thing, MDP) or (isinstance(thing, np.ndarray) and thing.nbytes > _LARGE_BYTES)

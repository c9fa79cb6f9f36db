"""A task packed for another machine, with its large pieces apart so that they travel once."""

import ast
import hashlib
import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fqi.mdp import MDP
from fqi.registry import SourceFile
from fqi.sweep.tasks import Task

_LARGE_BYTES = 2**16


@dataclass(frozen=True)
class Parcel:
    """A pickled task, the digests of its large pieces, and the files that its plugins import."""

    pickled: bytes
    digests: list[str]
    neighbours: dict[str, bytes]

    def open(self, pieces: Mapping[str, bytes], library: Path) -> Task:
        """Unpack the task, and make its plugins' neighbours importable from `library`."""
        for name, code in self.neighbours.items():
            (library / name).parent.mkdir(parents=True, exist_ok=True)
            (library / name).write_bytes(code)
        sys.path.append(str(library))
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
        self._neighbours: dict[SourceFile, dict[str, bytes]] = {}

    def pack(self, task: Task) -> Parcel:
        digests: dict[str, None] = {}
        neighbours: dict[str, bytes] = {}
        digest_of, neighbours_of = self._digest_of, self._neighbours_of

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: object) -> str | None:
                if isinstance(thing, SourceFile) and thing.path.suffix == ".py":
                    neighbours.update(neighbours_of(thing))
                elif _is_large(thing):
                    digests[digest := digest_of(thing)] = None
                    return digest
                return None

        Pickler(buffer := io.BytesIO()).dump(task)
        return Parcel(buffer.getvalue(), list(digests), neighbours)

    def _digest_of(self, thing: object) -> str:
        if id(thing) not in self._seen:
            piece = pickle.dumps(thing)
            digest = hashlib.sha256(piece).hexdigest()
            self.pieces[digest], self._seen[id(thing)] = piece, (thing, digest)
        return self._seen[id(thing)][1]

    def _neighbours_of(self, file: SourceFile) -> dict[str, bytes]:
        if file not in self._neighbours:
            self._neighbours[file] = _read_neighbours(file)
        return self._neighbours[file]


def _is_large(thing: object) -> bool:
    if isinstance(thing, bytes):
        return len(thing) > _LARGE_BYTES
    return isinstance(thing, MDP) or (isinstance(thing, np.ndarray) and thing.nbytes > _LARGE_BYTES)


def _read_neighbours(file: SourceFile) -> dict[str, bytes]:
    """The modules and packages beside a plugin that it imports, directly or through each other."""
    folder, unread, found = file.path.parent, [file.code], {}
    names = {"fqi"}  # a plugin may lie in a checkout
    while unread:
        for name in _imported_names(unread.pop()) - names:
            names.add(name)
            for path in [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/[!.]*.py")]:
                found[str(path.relative_to(folder))] = code = path.read_bytes()
                unread.append(code)
    return found


def _imported_names(code: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):  # if a run imports this file, that run will say so
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module and not x.level]
    return {name.partition(".")[0] for name in names}

"""What a run on a grid saved, and a number per cell for each thing that can be drawn of it.

value    V(s) of the run's Q, at its entropy weight
error    the largest |Q - Q*| among a state's actions, with Q* as in the run's log
weights  the sum of a state's weights
policy   arrows, over the largest reward among a state's actions
"""

import os
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from fqi import dp
from fqi.analysis.statistics import Floats
from fqi.envs import Source, load_mdp
from fqi.envs.loading import file_digest, is_data_file
from fqi.envs.rendering import grid_shape
from fqi.files import expand_home
from fqi.fitted.catalog import OPERATORS
from fqi.fitted.operators import Munchausen
from fqi.learning.oracle import solve_for_q_star
from fqi.logger import PROGRESS_FILE
from fqi.mdp import MDP
from fqi.registry import optional_parameters
from fqi.run_folder import ARRAYS_FILE, DAMAGED, DIGEST_SUFFIX, DONE, read_params, read_result

_NAME_IT = "name the MDP with --env, or env= in Python"
_SLACK = 1e-5  # relative, between a logged figure and the same one worked out again


@dataclass(frozen=True)
class Snapshot:
    """Q and the weights after an iteration. `step` is None for the run's end."""

    step: int | None
    q: Floats
    weights: Floats


@dataclass(frozen=True)
class GridRun:
    """A run's folder, opened. `snapshots` ends with the run's end."""

    folder: Path
    params: dict[str, Any]
    status: str
    mdp: MDP
    snapshots: list[Snapshot]
    last_row: dict[str, float]

    def at(self, step: int | None) -> Snapshot:
        for snapshot in self.snapshots:
            if snapshot.step == step:
                return snapshot
        every = self.params.get("snapshot_every")
        kept = f"one every {every}, up to {self.snapshots[-2].step}" if every else "none"
        raise ValueError(f"{self.folder} has no snapshot of iteration {step}; it kept {kept}")

    def cells(self, what: str, snapshot: Snapshot) -> Floats:
        """(S,). A Q that overflowed is shown at the largest size that the run allowed."""
        if what == "weights":
            return np.asarray(np.nan_to_num(snapshot.weights).sum(axis=1))
        if what == "policy":
            return np.asarray(self.mdp.rewards.max(axis=1))
        q = self._finite(snapshot.q)
        if what == "error":
            if not self._errors_are_the_logs:
                raise ValueError(
                    f"operator {self.params['operator']!r} aims at another Q than Q*, which only "
                    "its code knows; draw the value, the weights or the policy with --y"
                )
            return np.asarray(self._errors(q).max(axis=1))
        return self._value(q)

    def policy(self, snapshot: Snapshot) -> Floats:
        """(S, A). A Q that overflowed has none."""
        policy = dp.soft_policy(self.mdp, self._finite(snapshot.q), self.params["ent_wt"])
        return np.asarray(policy * np.isfinite(snapshot.q).all(axis=1, keepdims=True))

    def _finite(self, q: Floats) -> Floats:
        limit = self.params["max_q"]
        return np.nan_to_num(q, nan=limit, posinf=limit, neginf=-limit)

    def _value(self, q: Floats) -> Floats:
        q, ent_wt = np.where(self.mdp.allowed, q, -np.inf), self.params["ent_wt"]
        return np.asarray(ent_wt * logsumexp(q / ent_wt, axis=1) if ent_wt else q.max(axis=1))

    def _errors(self, q: Floats) -> Floats:
        """(S, A). Munchausen's Q holds a share of α log π = Q - V, which is no error."""
        reference = self._q_star + self._munchausen_scale * (q - self._value(q)[:, None])
        return np.where(self.mdp.allowed, np.abs(q - reference), 0)

    @cached_property
    def _munchausen_scale(self) -> float:
        name, arguments = OPERATORS.parse(self.params["operator"])
        if name != "munchausen":
            return 0
        return float((optional_parameters(Munchausen) | arguments)["scale"])

    @cached_property
    def _q_star(self) -> Floats:
        return solve_for_q_star(self.mdp, (1 - self._munchausen_scale) * self.params["ent_wt"]).q

    @cached_property
    def _errors_are_the_logs(self) -> bool:
        q = self.snapshots[-1].q
        if not np.isfinite(q).all():
            return True
        scored = self._errors(q)[self.mdp.allowed & self.mdp.reachable[:, None]]
        found = [scored.max(), np.sqrt(np.square(scored).mean())]
        logged = [self.last_row["q_error_max"], self.last_row["q_error_rms"]]
        slack = _SLACK * np.abs(self._q_star[self.mdp.allowed]).max()
        return np.allclose(found, logged, rtol=_SLACK, atol=slack)

    def explains_the_log(self) -> bool:
        """Whether the run's last figures follow from this MDP. Not every run has its digest."""
        random = dp.expected_return(self.mdp, dp.uniform_policy(self.mdp))
        slack = _SLACK * np.abs(self.mdp.rewards).max()
        if not np.isclose(random, self.last_row["returns_random"], rtol=_SLACK, atol=slack):
            return False
        is_a_plugins = OPERATORS.parse(self.params["operator"])[0] not in OPERATORS.builtins
        return is_a_plugins or self._errors_are_the_logs


def open_grid_run(path: str | os.PathLike[str], env: Source | None) -> GridRun:
    """Read a run's arrays, and load its MDP: from `env`, or else by the name that it recorded."""
    folder = expand_home(path)
    result = read_result(folder)  # first, as it refuses a newer format
    if result["status"] == DAMAGED:
        raise ValueError(f"{folder} is damaged: {result['error']}")
    params = read_params(folder) or {}
    has_ended = result["status"] in DONE and (folder / ARRAYS_FILE).exists()
    if not has_ended or not {"env", "ent_wt", "max_q", "operator"} <= params.keys():
        raise ValueError(f"{folder} is not the folder of an FQI run that came to its end")
    source = _recorded_source(params) if env is None else env
    try:
        loaded = load_mdp(source, params.get("discount"), params.get("horizon"))
    except ValueError as error:
        raise ValueError(f"{error}; {_NAME_IT}" if env is None else str(error)) from None
    grid_shape(loaded)
    try:
        with (folder / ARRAYS_FILE).open("rb") as file, np.load(file) as arrays:
            kept = [arrays.get(f"snapshot_{name}", ()) for name in ("step", "q", "weights")]
            snapshots = [Snapshot(int(step), *rest) for step, *rest in zip(*kept, strict=True)]
            snapshots.append(Snapshot(None, arrays["q"], arrays["weights"]))
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
        raise ValueError(f"{folder / ARRAYS_FILE} is damaged") from None
    if (shape := snapshots[-1].q.shape) != loaded.rewards.shape:
        raise ValueError(f"{folder} has a Q of shape {shape}, and the MDP {loaded.rewards.shape}")
    last_row = pd.read_csv(folder / PROGRESS_FILE).iloc[-1].to_dict()
    run = GridRun(folder, params, result["status"], loaded, snapshots, last_row)
    if not (_has_the_digest(source, loaded, params, result) and run.explains_the_log()):
        if env is None:
            raise ValueError(f"{source} has changed since the run; {_NAME_IT}")
        raise ValueError(f"that is not the MDP of {folder}, which ran on {params['env']}")
    return run


def _recorded_source(params: dict[str, Any]) -> str:
    """To look at a folder never runs code that it names."""
    env = str(params["env"])
    if ":" in re.sub(r"^gym:", "", env):
        raise ValueError(f"the run's env {env!r} is code, which is not run unasked; {_NAME_IT}")
    return env


def _has_the_digest(
    source: Source, mdp: MDP, params: dict[str, Any], result: dict[str, Any]
) -> bool:
    """Version 1 has none of the MDP itself, but one of a file's bytes. The suite has none."""
    digest = params.get("env" + DIGEST_SUFFIX) or ""
    if not re.fullmatch(r"[0-9a-f]{16}", digest) or digest == mdp._digest():
        return True
    if is_data_file(source) and is_data_file(params["env"]):
        return digest == file_digest(source)
    return result.get("format_version") == 1

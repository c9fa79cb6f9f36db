"""A solution by state name: as text to read, as JSON, and as a CSV file."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fqi.dp import Solution
from fqi.files import replacing, spreadsheet_text
from fqi.mdp import MDP

_MAX_PRINTED_STATES, _MAX_PRINTED_ACTIONS = 100, 6


def start_value(mdp: MDP, solution: Solution) -> float:
    """The mean value over the initial distribution."""
    return float((mdp.initial * solution.v).sum())


def format_value(value: float, tol: float) -> str:
    """To the decimals that the tolerance vouches for, but no more than six unless it is tiny."""
    decimals = max(6, -math.ceil(math.log10(tol)) - 2)
    rounded = round(value, decimals) + 0.0
    plain = abs(value) < 1e9 and decimals <= 12
    return f"{rounded:.{decimals}f}" if plain else f"{rounded:.12g}"


def format_states(mdp: MDP, solution: Solution, tol: float) -> str:
    """The first states' values and policies."""
    from tabulate import tabulate

    states, actions = _names(mdp)
    rows = [
        [_printable(name), format_value(value, tol), _format_policy(shares, actions)]
        for name, value, shares in zip(
            states[:_MAX_PRINTED_STATES], solution.v, solution.policy, strict=False
        )
    ]
    table: str = tabulate(
        rows, ["state", "value", "policy"], disable_numparse=True, colalign=["left", "right"]
    )
    if left_out := mdp.num_states - len(rows):
        table += f"\n... and {left_out:,} more; --out and --json give them all"
    return table


def format_json(mdp: MDP, solution: Solution) -> str:
    """One object, with the lists in state order."""
    states, actions = _names(mdp)
    fields = {
        "start_value": start_value(mdp, solution),
        "converged": solution.converged,
        "error_bound": solution.error_bound,
        "states": list(states),
        "actions": list(actions),
        "v": solution.v.tolist(),
        "policy": solution.policy.tolist(),
    }
    return json.dumps(fields, allow_nan=False)


def write_table(mdp: MDP, solution: Solution, path: Path) -> None:
    """A row per state: its value, a best action, and each action's Q and probability."""
    states, actions = _names(mdp)
    per_action = [f"{kind}_{name}" for kind in ("q", "policy") for name in actions]
    if is_parquet(path):
        _write_parquet(mdp, solution, per_action, path)
        return
    as_text = [spreadsheet_text(str(name)) for name in actions]
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="")
        writer = csv.writer(text)
        writer.writerow(["state", "value", "action", *per_action])
        for name, value, q, policy in zip(
            states, solution.v.tolist(), solution.q, solution.policy, strict=True
        ):
            # A spreadsheet would take -inf for a formula, so a forbidden pair's Q is left empty.
            numbers = ["" if x == -math.inf else x for x in q.tolist()] + policy.tolist()
            writer.writerow(
                [spreadsheet_text(str(name)), value, as_text[policy.argmax()], *numbers]
            )
        text.detach()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_parquet_table(path: Path) -> bool:
    """Whether `write_table` wrote this Parquet file."""
    import pyarrow.parquet

    try:
        titles = pyarrow.parquet.read_schema(path).names
    except pyarrow.ArrowException:
        return False
    return ",".join(titles).startswith("state,value,action,q_")


def _write_parquet(mdp: MDP, solution: Solution, per_action: list[str], path: Path) -> None:
    import pyarrow.parquet

    states, actions = _names(mdp)
    best = pyarrow.array(actions).take(solution.policy.argmax(axis=1))
    columns = [states, solution.v, best, *solution.q.T, *solution.policy.T]
    table = pyarrow.table(columns, ["state", "value", "action", *per_action])
    with replacing(path) as file:
        pyarrow.parquet.write_table(table, file)


def _names(mdp: MDP) -> tuple[Sequence[str | int], Sequence[str | int]]:
    return mdp.state_names or range(mdp.num_states), mdp.action_names or range(mdp.num_actions)


def _printable(name: str | int) -> str:
    return str(name) if str(name).isprintable() else repr(name)


def _format_policy(shares: NDArray[np.float64], actions: Sequence[str | int]) -> str:
    """The likeliest actions, with their probabilities unless one has it all."""
    order = np.argsort(-shares, kind="stable")
    likely = order[shares[order] >= min(0.005, shares.max())]
    if len(likely) == 1 and shares[likely[0]] >= 0.995:
        return _printable(actions[likely[0]])
    listed = [f"{_printable(actions[a])} ({shares[a]:.0%})" for a in likely[:_MAX_PRINTED_ACTIONS]]
    return ", ".join(listed + ["..."] * (len(likely) > len(listed)))

"""`fqi solve`: dynamic programming on any MDP, as a table, a file or a figure."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from fqi import dp
from fqi.analysis import solutions as tables
from fqi.analysis.saving import is_our_figure
from fqi.cli.flags import Parser, add_columns, naming_columns, number
from fqi.cli.outputs import (
    FIGURES,
    Output,
    add_overwrite,
    begins_with,
    check_nothing_is_lost,
    check_writable,
    user_path,
)
from fqi.dp.bounds import DEFAULT_TOL
from fqi.envs import load_mdp
from fqi.envs.grids import grid_shape
from fqi.mdp import MDP

_is_csv_table = begins_with('state,value,action,"?q_')


def solve(arguments: Sequence[str]) -> int:
    """Find an MDP's optimal values and policy, with a bound on their error."""
    flags = _parser().parse(arguments)
    if flags.columns:
        (flags.source,) = naming_columns([flags.source], flags.columns)
    _check_outputs(flags)
    with redirect_stdout(sys.stderr):  # what a user's code prints would spoil the JSON
        mdp = load_mdp(flags.source, flags.discount, flags.horizon)
    if flags.plot:
        grid_shape(mdp)
    try:
        solution = dp.solve(
            mdp, flags.ent_wt, flags.tol, flags.max_iterations, threads=flags.threads
        )
    except dp.NotConvergedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    # The files come first, so that `| head` cannot cut them off.
    if flags.out:
        tables.write_table(mdp, solution, flags.out)
    if flags.plot:
        from fqi.analysis.saving import write_figure
        from fqi.analysis.solutions import draw_solution

        title = f"{Path(flags.source).name}: {_settings(mdp, flags)}"
        write_figure(draw_solution(mdp, solution, title), flags.plot)
    print(tables.format_json(mdp, solution) if flags.json else _report(mdp, solution, flags))
    return 0


def _parser() -> Parser:
    parser = Parser("solve", solve.__doc__)
    parser.usage = "%(prog)s SOURCE [flags]"
    parser.add_argument(
        "source", metavar="SOURCE", help="a name from `fqi list`, a file, gym:ID or my.py:make"
    )
    add_number = partial(parser.add_argument, type=number)
    add_number("--discount", metavar="X", help="from 0 to 1 [the MDP's own, else 0.95]")
    add_number(
        "--horizon", metavar="N", help="steps of the printed return [the MDP's own, else 100]"
    )
    add_number("--ent-wt", metavar="X", default=0, help="weight of the entropy bonus [0]")
    add_number(
        "--tol",
        metavar="X",
        help="largest error allowed in any Q [1e-8, scaled for tiny or huge values]",
    )
    add_number(
        "--max-iterations",
        metavar="N",
        default=100_000,
        help="most sweeps and linear solves [100000]",
    )
    add_number("--threads", metavar="N", help="for a large MDP [one per core]")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument(
        "--out", type=user_path, metavar="FILE", help="write a .csv or .parquet, a row per state"
    )
    parser.add_argument(
        "--plot", type=user_path, metavar="FILE", help="draw a grid: .png, .pdf, .svg"
    )
    add_columns(parser, "the table")
    add_overwrite(parser)
    return parser


def _check_outputs(flags: argparse.Namespace) -> None:
    outputs = []
    if flags.out:
        is_ours = tables.is_parquet_table if tables.is_parquet(flags.out) else _is_csv_table
        outputs.append(Output(flags.out, is_ours, "out"))
        check_writable(outputs[-1], (".csv", ".parquet"))
    if flags.plot:
        outputs.append(Output(flags.plot, is_our_figure, "plot"))
        check_writable(outputs[-1], FIGURES)
    check_nothing_is_lost(outputs, [flags.source], overwrite=flags.overwrite)


def _settings(mdp: MDP, flags: argparse.Namespace) -> str:
    text = f"discount {mdp.discount:.15g}"
    if flags.ent_wt:
        text += f", ent_wt {flags.ent_wt}"
    return text


def _report(mdp: MDP, solution: dp.Solution, flags: argparse.Namespace) -> str:
    size = abs(solution.v).max()
    tol = flags.tol or DEFAULT_TOL
    if solution.error_bound < size < 1e-3:  # then show as many digits as for larger values
        tol = min(tol, DEFAULT_TOL * size)
    earned = tables.format_value(dp.expected_return(mdp, solution.policy), tol)
    facts = {
        "states": f"{mdp.num_states:,}",
        "actions": f"{mdp.num_actions:,}",
        "start value": tables.format_value(tables.start_value(mdp, solution), tol),
        "error bound": f"{solution.error_bound:.2g}",
        "converged": "yes",
        "iterations": f"{solution.iterations:,}",
        "return": f"{earned} (of this policy, undiscounted, at horizon {mdp.horizon:,})",
    }
    lines = [f"{flags.source}: {_settings(mdp, flags)}"]
    lines += [f"{name:13}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", tables.format_states(mdp, solution, tol)])

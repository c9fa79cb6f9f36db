"""Measure the learning signal of an actor at each checkpoint, or film its values."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fqi.checks import COUNT, Interval
from fqi.cli.deep.tool import SEVERAL, add_file, add_states, changes, outputs, tool_parser
from fqi.cli.flags import Parser, number
from fqi.cli.outputs import begins_with
from fqi.files import replacing, spreadsheet_text
from fqi.run_folder import AUTOMATIC, DIGEST_SUFFIX, read_params

if TYPE_CHECKING:
    from fqi.deep.probes.actors import Actor
    from fqi.deep.probes.signals import VAE

FORMAT_VERSION = 1


def main(arguments: Sequence[str]) -> int:
    asked = _parser().parse(arguments)
    asked.episodes = Interval(2, 1024).integer("episodes", asked.episodes)
    epochs = COUNT.integer("epochs", asked.epochs)
    paths = outputs(asked, ".csv", begins_with(r"run,env_steps,.*,format_version\r?\n"))
    from fqi.deep.checkpoints import find_runs
    from fqi.deep.probes.actors import Actor, StateSet, check_same_spaces
    from fqi.deep.probes.signals import check_filmable, fit_vae

    runs = find_runs(asked.source)
    if asked.gif and len(runs) > 1:
        raise ValueError(f"--gif films one run, not {len(runs)}; name one, such as {runs[0]}")
    best = {run: Actor.load(run, changes(asked), trust=asked.trust) for run in runs}
    actor, vae = best[runs[0]], None
    if asked.gif:
        check_filmable(actor)
    if asked.states:
        check_same_spaces({run: each.plan for run, each in best.items()})
        vae = fit_vae(actor, StateSet(asked.states, actor), epochs)
    if asked.gif:
        _film(actor, vae, asked.gif)
    if paths.keys() != {"gif"}:
        settings = {run: _settings(run, actor) for run, actor in best.items()}
        _write({run: _rows(run, vae, asked) for run in runs}, settings, asked)
    for path in paths.values():
        print(f"Wrote {path}")
    return 0


def _parser() -> Parser:
    parser = tool_parser("probe", __doc__, SEVERAL)
    add_file(parser, "--out", "a .csv with a row per checkpoint")
    add_file(parser, "--plot", "draw its mean and spread over runs")
    add_file(parser, "--gif", "film a game, with values and the policy")
    add = parser.add_argument
    add("--episodes", type=number, default=10, metavar="N", help="for each checkpoint [10]")
    add_states(parser, "to which a VAE is fitted that says how familiar a state is", required=False)
    return parser


def _settings(run: Path, actor: "Actor") -> dict[str, Any]:
    """With the run's digests, so that two versions of an agent or an MDP get two lines."""
    recorded = (read_params(run) if run.is_dir() else None) or {}
    digests = {name: x for name, x in recorded.items() if name.endswith(DIGEST_SUFFIX)}
    automatic = {AUTOMATIC: " ".join(recorded.get(AUTOMATIC, ()))}
    return {"agent": actor.plan.agent.name, **actor.plan.values, **digests, **automatic}


def _film(actor: "Actor", vae: "VAE | None", path: Path) -> None:
    from fqi.analysis.deep.actor_film import draw_frames
    from fqi.deep.probes.playback import write_gif
    from fqi.deep.probes.signals import film_game

    game = film_game(actor, vae)
    write_gif(draw_frames(game), path, game.per_second)


def _rows(run: Path, vae: "VAE | None", asked: argparse.Namespace) -> list[dict[str, Any]]:
    from tabulate import tabulate

    from fqi.deep.checkpoints import kept_checkpoints, read_checkpoint
    from fqi.deep.probes.actors import Actor
    from fqi.deep.probes.signals import measure

    print(run, flush=True)
    rows = [
        {"env_steps": read_checkpoint(path)["env_steps"]}
        | measure(Actor.load(path, changes(asked), trust=asked.trust), asked.episodes, vae)
        for path in kept_checkpoints(run)
    ]
    print(tabulate(rows, "keys", floatfmt=".4g", intfmt=","), end="\n\n", flush=True)
    return rows


def _write(
    rows: dict[Path, list[dict[str, Any]]],
    settings: dict[Path, dict[str, Any]],
    asked: argparse.Namespace,
) -> None:
    import pandas as pd

    from fqi.analysis import write_figure
    from fqi.analysis.deep.actor_curves import draw_probes

    table = pd.DataFrame([{"run": run.resolve().name} | row for run in rows for row in rows[run]])
    if asked.out:
        saved = table.assign(run=table.run.map(spreadsheet_text), format_version=FORMAT_VERSION)
        with replacing(asked.out) as file:
            saved.to_csv(file, index=False, na_rep="nan")
    if asked.plot:
        named = {run.resolve().name: values for run, values in settings.items()}
        write_figure(draw_probes(table, named), asked.plot)

"""Play a checkpoint's greedy policy: into a GIF, a file of trajectories, or a figure."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fqi.checks import COUNT, FRACTION
from fqi.cli.deep.tool import INSTEAD, ONE, add_file, changes, made_by, outputs, tool_parser
from fqi.cli.flags import Parser, number

if TYPE_CHECKING:
    from fqi.deep.plan import Plan
    from fqi.deep.step import Environments, Step

# What takes in each step, and what then writes the file.
_Output = tuple[Callable[["Step"], None], Callable[[Path], None]]


def main(arguments: Sequence[str]) -> int:
    asked = _parser().parse(arguments)
    episodes = COUNT.integer("episodes", asked.episodes)
    paths = outputs(asked, ".npz")
    from fqi.deep.checkpoints import find_checkpoint, restore
    from fqi.deep.evaluation import evaluation, games

    checkpoint = find_checkpoint(asked.source)
    agent, plan = restore(checkpoint, changes(asked), trust=asked.trust)
    epsilon = plan.settings.eval_epsilon if asked.epsilon is None else asked.epsilon
    epsilon = FRACTION.number("epsilon", epsilon)
    print(f"Playing {checkpoint} on {plan.settings.env}", flush=True)

    with evaluation(agent, plan, epsilon, render="gif" in paths) as (steps, envs):
        writers = {
            path: _output(flag, agent, plan, envs, made_by(asked)) for flag, path in paths.items()
        }
        for game in range(episodes):
            scores = []
            for step in games(steps, 1):
                scores.append(step.score[0])
                for add, _ in writers.values():
                    add(step)
            print(f"Game {game + 1}: {sum(scores):g} in {len(scores):,} steps", flush=True)
        for path, (_, write) in writers.items():
            write(path)
            print(f"Wrote {path}")
    return 0


def _parser() -> Parser:
    parser = tool_parser("play", __doc__, ONE)
    add_file(parser, "--out", "record every game in a .npz file of trajectories")
    add_file(parser, "--plot", "draw the distributions of a c51 or quantile head")
    add_file(parser, "--gif", "film the first game")
    add = parser.add_argument
    add("--episodes", type=number, default=1, metavar="N", help="games to play [1]")
    add("--epsilon", type=number, metavar="X", help="the share of random actions [as evaluated]")
    add("--horizon", type=number, metavar="N", help=INSTEAD)
    return parser


def _output(flag: str, agent: Any, plan: "Plan", envs: "Environments", command: str) -> _Output:
    if flag == "gif":
        from fqi.deep.probes.playback import Film

        return (film := Film(envs)).add, film.write
    if flag == "out":
        from fqi.deep.trajectories import Recorder

        recorder = Recorder(plan.problem)
        return recorder.add, lambda path: recorder.write(path, command)
    from fqi.analysis import write_figure
    from fqi.analysis.deep.distributions import draw_distributions
    from fqi.deep.probes.playback import Selection

    chosen = Selection(agent, plan.problem.discount, np.random.default_rng(plan.seed("agent")))
    return chosen.add, lambda path: write_figure(draw_distributions(chosen.distributions()), path)

"""Record a set of states from the best checkpoint of each run."""

from collections.abc import Sequence

from fqi.checks import COUNT, FRACTION
from fqi.cli.deep.tool import SEVERAL, add_file, changes, made_by, outputs, tool_parser
from fqi.cli.flags import number


def main(arguments: Sequence[str]) -> int:
    parser = tool_parser("states", __doc__, SEVERAL)
    add_file(parser, "--out", "a .npz file of trajectories", required=True)
    add = parser.add_argument
    add("--episodes", type=number, default=10, metavar="N", help="games of each run [10]")
    add("--epsilon", type=number, default=0.05, metavar="X", help="share of random actions [0.05]")
    asked = parser.parse(arguments)
    episodes = COUNT.integer("episodes", asked.episodes)
    epsilon = FRACTION.number("epsilon", asked.epsilon)
    outputs(asked, ".npz")
    from fqi.deep.checkpoints import find_checkpoint, find_runs, restore
    from fqi.deep.evaluation import evaluation, games
    from fqi.deep.probes.actors import check_same_spaces
    from fqi.deep.trajectories import Recorder

    paths = [find_checkpoint(run) for run in find_runs(asked.source)]
    experts = {path: restore(path, changes(asked), trust=asked.trust) for path in paths}
    check_same_spaces({path: plan for path, (_, plan) in experts.items()})
    recorder = Recorder(experts[paths[0]][1].problem)
    for path, (agent, plan) in experts.items():
        scores = []
        with evaluation(agent, plan, epsilon) as (steps, _):
            for step in games(steps, episodes):
                recorder.add(step)
                scores.append(step.score[0])
        print(f"{path}: {len(scores):,} states, mean score {sum(scores) / episodes:g}", flush=True)
    recorder.write(asked.out, made_by(asked))
    print(f"Wrote {asked.out}")
    return 0

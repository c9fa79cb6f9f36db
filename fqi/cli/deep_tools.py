"""The tools of `fqi deep` that work on checkpoints.

Each writes its data to --out, its figure to --plot and its film to --gif, as far as it has those.
Trajectories and checkpoints are what other work builds on, so each records the command that made
it, and only that same command replaces it unasked.

A tool imports its probe after it has read its flags, so that --help loads no torch.
"""

from __future__ import annotations

import hashlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fqi import analysis
from fqi.analysis.saving import is_our_figure
from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, Interval
from fqi.cli.flags import Parser, number
from fqi.cli.outputs import (
    FIGURES,
    Output,
    add_overwrite,
    begins_with,
    check_nothing_is_lost,
    check_writable,
    user_path,
)
from fqi.files import replacing, spreadsheet_text
from fqi.run_folder import AUTOMATIC, DIGEST_SUFFIX, read_params
from fqi.system import progress_bar

if TYPE_CHECKING:
    from fqi.deep.experts import Buffer
    from fqi.deep.plan import Plan
    from fqi.deep.probes.actors import Actor
    from fqi.deep.probes.signals import VAE

_PROBE_FORMAT_VERSION = 1
_SAMPLES = Interval(1, 10_000)  # so that anchors times partners fit in a file
_BUFFER_SIZE = 10_000
_INSTEAD = "in place of the run's own"
_FLAGS_THAT_CHANGE_NO_DATA = ("out", "plot", "gif", "overwrite", "trust", "device")


def play(arguments: Sequence[str]) -> int:
    """Play a checkpoint's greedy policy: into a GIF, a file of trajectories, or a figure."""
    parser = _parser(play)
    _add_file(parser, "--out", "record every game in a .npz file of trajectories")
    _add_file(parser, "--plot", "draw the distributions of a c51 or quantile head")
    _add_file(parser, "--gif", "film the first game")
    add = parser.add_argument
    add("--episodes", type=number, default=1, metavar="N", help="games to play [1]")
    add("--epsilon", type=number, metavar="X", help="the share of random actions [as evaluated]")
    add("--horizon", type=number, metavar="N", help=_INSTEAD)
    args = parser.parse(arguments)
    episodes = COUNT.integer("episodes", args.episodes)
    _check_outputs(args, ".npz")

    from fqi.deep.checkpoints import find_checkpoint, restore
    from fqi.deep.evaluation import evaluation, games
    from fqi.deep.probes.playback import DistributionProbe, Film
    from fqi.deep.trajectories import Recorder

    checkpoint = find_checkpoint(args.source)
    agent, plan = restore(checkpoint, _changes(args), trust=args.trust)
    epsilon = plan.settings.eval_epsilon if args.epsilon is None else args.epsilon
    epsilon = FRACTION.number("epsilon", epsilon)
    print(f"Playing {checkpoint} on {plan.settings.env}", flush=True)

    with evaluation(agent, plan, epsilon, render=bool(args.gif)) as (steps, envs):
        film = Film(envs) if args.gif else None
        recorder = Recorder(plan.problem) if args.out else None
        predictions = DistributionProbe(agent, plan) if args.plot else None
        watchers = [watcher for watcher in (film, recorder, predictions) if watcher]
        for game in range(episodes):
            scores = []
            for step in games(steps, 1):
                scores.append(step.score[0])
                for watcher in watchers:
                    watcher.add(step)
            print(f"Game {game + 1}: {sum(scores):g} in {len(scores):,} steps", flush=True)

    if film:
        film.write(args.gif)
        print(f"Wrote {args.gif}")
    if recorder:
        recorder.write(args.out, _made_by(args))
        print(f"Wrote {args.out}")
    if predictions:
        from fqi.analysis.deep import draw_distributions

        analysis.write_figure(draw_distributions(predictions.distributions()), args.plot)
        print(f"Wrote {args.plot}")
    return 0


def probe(arguments: Sequence[str]) -> int:
    """Measure the learning signal of an actor at each checkpoint, or film its values."""
    parser = _parser(probe, several_runs=True)
    _add_file(parser, "--out", "a .csv with a row per checkpoint")
    _add_file(parser, "--plot", "draw its mean and spread over runs")
    _add_file(parser, "--gif", "film a game, with values and the policy")
    add = parser.add_argument
    add("--episodes", type=number, default=10, metavar="N", help="for each checkpoint [10]")
    _add_states(parser, "to which a VAE is fitted that says how familiar a state is")
    args = parser.parse(arguments)
    args.episodes = Interval(2, 1024).integer("episodes", args.episodes)
    epochs = COUNT.integer("epochs", args.epochs)
    _check_outputs(args, ".csv", begins_with(r"run,env_steps,.*,format_version\r?\n"))

    from fqi.deep.checkpoints import find_runs
    from fqi.deep.probes.actors import Actor, StateSet, check_same_spaces
    from fqi.deep.probes.playback import write_gif
    from fqi.deep.probes.signals import check_filmable, film_game, fit_vae

    runs = find_runs(args.source)
    if args.gif and len(runs) > 1:
        raise ValueError(f"--gif films one run, not {len(runs)}; name one, such as {runs[0]}")
    best = {run: Actor.load(run, _changes(args), trust=args.trust) for run in runs}
    first = best[runs[0]]
    if args.gif:
        check_filmable(first)

    vae = None
    if args.states:
        check_same_spaces({run: actor.plan for run, actor in best.items()})
        vae = fit_vae(first, StateSet(args.states, first), epochs)
    if args.gif:
        from fqi.analysis.deep import draw_frames

        game = film_game(first, vae)
        write_gif(draw_frames(game), args.gif, game.per_second)
    if args.out or args.plot or not args.gif:
        _probe_checkpoints(best, vae, args)
    for path in (args.gif, args.out, args.plot):
        if path:
            print(f"Wrote {path}")
    return 0


def _probe_checkpoints(best: dict[Path, Actor], vae: VAE | None, args: Namespace) -> None:
    """Print a table for each run, and write all their rows to --out and --plot."""
    import pandas as pd
    from tabulate import tabulate

    from fqi.analysis.deep import draw_probes
    from fqi.deep.checkpoints import kept_checkpoints, read_checkpoint
    from fqi.deep.probes.actors import Actor
    from fqi.deep.probes.signals import measure

    all_rows, settings = [], {}
    for run, best_actor in best.items():
        print(run, flush=True)
        rows = []
        for path in kept_checkpoints(run):
            actor = Actor.load(path, _changes(args), trust=args.trust)
            env_steps = read_checkpoint(path)["env_steps"]
            rows.append({"env_steps": env_steps, **measure(actor, args.episodes, vae)})
        print(tabulate(rows, "keys", floatfmt=".4g", intfmt=","), end="\n\n", flush=True)
        name = run.resolve().name
        all_rows += [{"run": name, **row} for row in rows]
        settings[name] = _settings_of(run, best_actor.plan)

    table = pd.DataFrame(all_rows)
    if args.out:
        names = table.run.map(spreadsheet_text)
        saved = table.assign(run=names, format_version=_PROBE_FORMAT_VERSION)
        with replacing(args.out) as file:
            saved.to_csv(file, index=False, na_rep="nan")
    if args.plot:
        analysis.write_figure(draw_probes(table, settings), args.plot)


def _settings_of(run: Path, plan: Plan) -> dict[str, Any]:
    """With the run's digests, so that two versions of an agent or an MDP get two lines."""
    recorded = (read_params(run) if run.is_dir() else None) or {}
    digests = {name: x for name, x in recorded.items() if name.endswith(DIGEST_SUFFIX)}
    automatic = " ".join(recorded.get(AUTOMATIC, ()))
    return {"agent": plan.agent.name, **plan.values, **digests, AUTOMATIC: automatic}


def gradients(arguments: Sequence[str]) -> int:
    """Measure how the gradients of a checkpoint's samples agree: the cosines between them."""
    args = _gradients_parser().parse(arguments)
    anchors = _SAMPLES.integer("anchors", args.anchors)
    partners = _SAMPLES.integer("partners", args.partners)
    _check_outputs(args, ".npz", _holds_cosines)

    from fqi.analysis.deep import draw_cosines
    from fqi.deep.checkpoints import find_checkpoint, restore
    from fqi.deep.envs.atari import RAM_BYTES
    from fqi.deep.formats import GRADIENTS
    from fqi.deep.probes.gradients import Gradients, find_critic, find_features, measure

    ram_bytes = [Interval(0, RAM_BYTES - 1).integer("ram_bytes", x) for x in args.ram_bytes]
    checkpoint = find_checkpoint(args.source)
    agent, plan = restore(checkpoint, _changes(args), trust=args.trust)
    critic = find_critic(agent, args.objective)
    buffer = _fill_buffer(checkpoint, plan, args)
    features = find_features(buffer, plan.problem, ram_bytes)
    if features:
        print(f"Distances are in {features.name}", flush=True)
    else:
        print("These states have no RAM, coordinates or features, so no distances", flush=True)

    per_sample = Gradients(critic, buffer, args.objective, _with_progress)
    rng = np.random.default_rng(plan.seed("agent"))
    arrays = measure(per_sample, features, rng, anchors=anchors, partners=partners)
    GRADIENTS.write(args.out, arrays | {"objective": args.objective})
    analysis.write_figure(draw_cosines(args.out), args.plot)
    print(f"Mean cosine with the whole buffer's gradient: {per_sample.with_whole.mean():.3f}")
    print(f"Wrote {args.out} and {args.plot}")
    return 0


def _gradients_parser() -> Parser:
    parser = _parser(gradients)
    add = parser.add_argument
    add(
        "--objective",
        choices=("value", "td", "lambda"),
        default="td",
        help="V or max Q itself, its one-step loss, or its loss against λ-returns [td]",
    )
    add("--anchors", type=number, default=2000, metavar="N", help="steps to compare from [2000]")
    add("--partners", type=number, default=200, metavar="N", help="random steps for each [200]")
    add("--ram-bytes", type=number, nargs="+", default=[], metavar="N", help="0 to 127 [all]")
    add("--expert", metavar="FILE", help="whose games [td-lambda's expert, else the checkpoint's]")
    add("--expert-epsilon", type=number, metavar="X", help="[td-lambda's, else 0.01]")
    add("--buffer-size", type=number, metavar="N", help="steps to play [td-lambda's, else 10000]")
    for flag, name in (("--out", "gradients.npz"), ("--plot", "gradients.png")):
        add(flag, type=user_path, default=name, metavar="FILE", help=f"where to write [{name}]")
    return parser


def _fill_buffer(checkpoint: Path, plan: Plan, args: Namespace) -> Buffer:
    """A checkpoint of td-lambda gets the buffer that it learned from, and any other plays."""
    from fqi.deep.checkpoints import read_checkpoint
    from fqi.deep.experts import EPSILON, Expert, expert_file
    from fqi.deep.runner import check_memory

    saved = read_checkpoint(checkpoint)["settings"]
    if "expert" not in saved:
        saved = {"expert": checkpoint, "expert_epsilon": EPSILON, "buffer_size": _BUFFER_SIZE}
    name = args.expert or saved["expert"]
    epsilon = saved["expert_epsilon"] if args.expert_epsilon is None else args.expert_epsilon
    epsilon = FRACTION.number("expert_epsilon", epsilon)
    size = saved["buffer_size"] if args.buffer_size is None else args.buffer_size
    size = COUNT.integer("buffer_size", size)

    expert = Expert(expert_file(name) if name else None, plan, epsilon=epsilon, trust=args.trust)
    has_ram = bool(plan.problem.stack) and not expert.recorded
    if args.ram_bytes and not has_ram:
        raise ValueError("--ram-bytes is for an Atari game with a checkpoint as its expert")
    if expert.recorded and (args.expert_epsilon is not None or args.buffer_size is not None):
        raise ValueError(f"{name} is used whole, with no --expert-epsilon or --buffer-size")
    check_memory(expert.buffer_bytes(size))
    print(f"Probing {checkpoint} on games of {name or 'the optimal policy'}", flush=True)
    return expert.fill(size, ram=has_ram)


def _holds_cosines(path: Path) -> bool:
    from fqi.deep.formats import GRADIENTS

    try:
        GRADIENTS.read(path)
    except ValueError:
        return False
    return True


def _with_progress(name: str, work: list[Any]) -> Iterator[Any]:
    with progress_bar(name, "{desc}: {percentage:3.0f}%, {remaining} left", len(work)) as bar:
        for item in work:
            yield item
            bar.update()


def states(arguments: Sequence[str]) -> int:
    """Record a set of states from the best checkpoint of each run."""
    parser = _parser(states, several_runs=True)
    _add_file(parser, "--out", "a .npz file of trajectories", required=True)
    add = parser.add_argument
    add("--episodes", type=number, default=10, metavar="N", help="games of each run [10]")
    add("--epsilon", type=number, default=0.05, metavar="X", help="share of random actions [0.05]")
    args = parser.parse(arguments)
    episodes = COUNT.integer("episodes", args.episodes)
    epsilon = FRACTION.number("epsilon", args.epsilon)
    _check_outputs(args, ".npz")

    from fqi.deep.checkpoints import find_checkpoint, find_runs, restore
    from fqi.deep.evaluation import evaluation, games
    from fqi.deep.probes.actors import check_same_spaces
    from fqi.deep.trajectories import Recorder

    paths = [find_checkpoint(run) for run in find_runs(args.source)]
    agents, plans = {}, {}
    for path in paths:
        agents[path], plans[path] = restore(path, _changes(args), trust=args.trust)
    check_same_spaces(plans)

    recorder = Recorder(plans[paths[0]].problem)
    for path, agent in agents.items():
        scores = []
        with evaluation(agent, plans[path], epsilon) as (steps, _):
            for step in games(steps, episodes):
                recorder.add(step)
                scores.append(step.score[0])
        print(f"{path}: {len(scores):,} states, mean score {sum(scores) / episodes:g}", flush=True)
    recorder.write(args.out, _made_by(args))
    print(f"Wrote {args.out}")
    return 0


def distill(arguments: Sequence[str]) -> int:
    """Teach a new network the policy of a saved actor."""
    parser = _parser(distill)
    _add_states(parser, "on which to imitate", required=True)
    _add_file(parser, "--out", "the student's checkpoint", required=True)
    add = parser.add_argument
    add("--arch", metavar="NAME", help="the student's [the expert's]")
    add("--lr", type=number, default=5e-4, metavar="X", help="Adam's learning rate [0.0005]")
    args = parser.parse(arguments)
    epochs = COUNT.integer("epochs", args.epochs)
    lr = POSITIVE.number("lr", args.lr)
    _check_outputs(args, ".pt")

    from fqi.deep.checkpoints import write_agent
    from fqi.deep.probes import distillation
    from fqi.deep.probes.actors import Actor, StateSet

    expert = Actor.load(args.source, _changes(args), trust=args.trust)
    student = distillation.new_student(expert, args.arch)
    state_set = StateSet(args.states, expert)
    before = distillation.compare(expert, student, state_set)
    distillation.distill(expert, student, state_set, epochs=epochs, lr=lr)
    after = distillation.compare(expert, student, state_set)
    print(
        f"KL from {before.kl:.3g} to {after.kl:.3g}; "
        f"the same greedy action in {after.same_action:.1%}"
    )
    write_agent(args.out, student.plan, 0, student.agent.get_state(), made_by=_made_by(args))
    print(f"Wrote {args.out}")
    return 0


def mask(arguments: Sequence[str]) -> int:
    """Learn which pixels or features a saved actor needs, and draw them."""
    parser = _parser(mask)
    _add_states(parser, "on which to learn the mask", required=True)
    _add_file(parser, "--plot", "draw the masks", required=True)
    add = parser.add_argument
    add("--size-wt", type=number, default=1e-5, metavar="X", help="the cost of a pixel [1e-05]")
    add("--lr", type=number, default=1e-4, metavar="X", help="Adam's learning rate [0.0001]")
    args = parser.parse(arguments)
    epochs = COUNT.integer("epochs", args.epochs)
    lr = POSITIVE.number("lr", args.lr)
    size_wt = NON_NEGATIVE.number("size_wt", args.size_wt)
    _check_outputs(args)

    from fqi.analysis.deep import draw_masks
    from fqi.deep.probes.actors import Actor, StateSet
    from fqi.deep.probes.distillation import fit_masks

    actor = Actor.load(args.source, _changes(args), trust=args.trust)
    state_set = StateSet(args.states, actor)
    try:
        found = fit_masks(actor, state_set, epochs=epochs, lr=lr, size_wt=size_wt)
    except ValueError as error:
        raise ValueError(f"{args.source}: {error}") from None
    print(f"Mean mask {found.masks.mean():.3g}: KL {found.kl:.3g}; with 0, {found.kl_blank:.3g}")
    analysis.write_figure(draw_masks(found), args.plot)
    print(f"Wrote {args.plot}")
    return 0


# A function's name is that of its tool, and its docstring is the tool's line in --help.
TOOLS = {tool.__name__: tool for tool in (play, probe, gradients, states, distill, mask)}


# The flags that the tools share


def _parser(tool: Callable[..., int], *, several_runs: bool = False) -> Parser:
    if several_runs:
        source, about = "RUNS", "a folder of runs, a run, or a .pt file"
    else:
        source, about = "CHECKPOINT", "a .pt file, or a run for its best"
    parser = Parser(f"deep {tool.__name__}", tool.__doc__)
    parser.usage = f"%(prog)s {source} [flags]"
    parser.add_argument("source", type=user_path, metavar=source, help=about)
    add = parser.add_argument_group("of every tool").add_argument
    add("--env", metavar="NAME", help=_INSTEAD)
    add("--seed", type=number, metavar="N", help=_INSTEAD)
    add("--device", metavar="NAME", help="the torch device [auto]")
    add("--trust", action="store_true", help="run the Python files that a checkpoint names")
    add_overwrite(parser)
    return parser


def _add_file(parser: Parser, flag: str, about: str, *, required: bool = False) -> None:
    parser.add_argument(flag, type=user_path, required=required, metavar="FILE", help=about)


def _add_states(parser: Parser, purpose: str, *, required: bool = False) -> None:
    _add_file(parser, "--states", f"a file of trajectories, {purpose}", required=required)
    about = "passes over those states [100]"
    parser.add_argument("--epochs", type=number, default=100, metavar="N", help=about)


def _changes(args: Namespace) -> dict[str, Any]:
    """The settings that take the place of a checkpoint's."""
    given = {name: getattr(args, name, None) for name in ("env", "seed", "horizon", "device")}
    return {name: value for name, value in given.items() if value is not None}


# The files that they write


def _check_outputs(
    args: Namespace, suffix: str = "", is_ours: Callable[[Path], bool] | None = None
) -> None:
    """Refuse files that cannot be written, or that would replace something of the user's.

    `suffix` and `is_ours` are for --out. Without `is_ours`, that file records its command.
    """

    def is_of_this_command(path: Path) -> bool:
        return _recorded_maker(path) == _made_by(args)

    kinds: dict[str, tuple[Sequence[str], Callable[[Path], bool]]] = {
        "gif": ([".gif"], is_our_figure),
        "out": ([suffix], is_ours or is_of_this_command),
        "plot": (FIGURES, is_our_figure),
    }
    outputs = []
    for flag, (suffixes, recognise) in kinds.items():
        if path := getattr(args, flag, None):
            output = Output(path, recognise, flag)
            check_writable(output, suffixes)
            outputs.append(output)
    check_nothing_is_lost(outputs, _inputs(args), overwrite=args.overwrite)


def _inputs(args: Namespace) -> Iterator[object]:
    """What the flags name, and what the settings of the checkpoints among them do."""
    from fqi.deep.checkpoints import find_checkpoint, find_runs, read_checkpoint

    yield from _data_flags(args).values()
    sources = find_runs(args.source)
    expert = getattr(args, "expert", None)
    if expert and not expert.lower().endswith(".npz"):
        sources.append(user_path(expert))
    for source in sources:
        yield from read_checkpoint(find_checkpoint(source))["settings"].values()


def _data_flags(args: Namespace) -> dict[str, Any]:
    flags = sorted(vars(args).items())
    return {name: value for name, value in flags if name not in _FLAGS_THAT_CHANGE_NO_DATA}


def _made_by(args: Namespace) -> str:
    """A digest of the command. A file that is passed on then tells nobody its maker's paths."""
    flags = {
        name: str(value.resolve() if isinstance(value, Path) else value)
        for name, value in _data_flags(args).items()
    }
    return hashlib.sha256(repr(flags).encode()).hexdigest()[:16]


def _recorded_maker(path: Path) -> object:
    from fqi.deep.checkpoints import read_checkpoint
    from fqi.mdp.archive import open_archive

    try:
        if path.suffix.lower() == ".pt":
            return read_checkpoint(path)["made_by"]
        with open_archive(path) as archive:
            return str(archive.read(["made_by"])["made_by"])
    except (KeyError, ValueError):
        return None

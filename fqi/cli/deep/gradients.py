"""Measure how the gradients of a checkpoint's samples agree: the cosines between them."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fqi.checks import COUNT, FRACTION, Interval
from fqi.cli.deep.tool import ONE, changes, outputs, tool_parser
from fqi.cli.flags import Parser, number
from fqi.cli.outputs import user_path
from fqi.system import progress_bar

if TYPE_CHECKING:
    from fqi.deep.plan import Plan
    from fqi.deep.probes.experts import Buffer

_SAMPLES = Interval(1, 10_000)  # so that anchors times partners fit in a file
_BUFFER_SIZE = 10_000


def main(arguments: Sequence[str]) -> int:
    asked = _parser().parse(arguments)
    counts = {x: _SAMPLES.integer(x, getattr(asked, x)) for x in ("anchors", "partners")}
    outputs(asked, ".npz", _holds_cosines)
    from fqi.analysis import write_figure
    from fqi.analysis.deep.interference import draw_cosines
    from fqi.deep.checkpoints import find_checkpoint, restore
    from fqi.deep.envs.atari import RAM_BYTES
    from fqi.deep.formats import GRADIENTS
    from fqi.deep.probes.gradients import Gradients, find_critic, find_features, measure

    ram_bytes = [Interval(0, RAM_BYTES - 1).integer("ram_bytes", x) for x in asked.ram_bytes]
    checkpoint = find_checkpoint(asked.source)
    agent, plan = restore(checkpoint, changes(asked), trust=asked.trust)
    critic = find_critic(agent, asked.objective)
    buffer = _fill(checkpoint, plan, asked)
    features = find_features(buffer, plan.problem, ram_bytes)
    if features:
        print(f"Distances are in {features.name}", flush=True)
    else:
        print("These states have no RAM, coordinates or features, so no distances", flush=True)

    gradients = Gradients(critic, buffer, asked.objective, _shown)
    found = measure(gradients, features, np.random.default_rng(plan.seed("agent")), **counts)
    GRADIENTS.write(asked.out, found | {"objective": asked.objective})
    write_figure(draw_cosines(asked.out), asked.plot)
    print(f"Mean cosine with the whole buffer's gradient: {gradients.with_whole.mean():.3f}")
    print(f"Wrote {asked.out} and {asked.plot}")
    return 0


def _holds_cosines(path: Path) -> bool:
    from fqi.deep.formats import GRADIENTS

    try:
        return bool(GRADIENTS.read(path))
    except ValueError:
        return False


def _fill(checkpoint: Path, plan: "Plan", asked: Namespace) -> "Buffer":
    """A checkpoint of td-lambda gets the buffer that it learned from, and any other plays."""
    from fqi.deep.checkpoints import read_checkpoint
    from fqi.deep.probes.experts import EPSILON, Expert, expert_file
    from fqi.deep.runner import check_memory

    saved = read_checkpoint(checkpoint)["settings"]
    if "expert" not in saved:
        saved = {"expert": checkpoint, "expert_epsilon": EPSILON, "buffer_size": _BUFFER_SIZE}
    name = asked.expert or saved["expert"]
    epsilon = saved["expert_epsilon"] if asked.expert_epsilon is None else asked.expert_epsilon
    size = saved["buffer_size"] if asked.buffer_size is None else asked.buffer_size
    epsilon, size = FRACTION.number("expert_epsilon", epsilon), COUNT.integer("buffer_size", size)
    expert = Expert(expert_file(name) if name else None, plan, epsilon=epsilon, trust=asked.trust)
    has_ram = bool(plan.problem.stack) and not expert.recorded
    if asked.ram_bytes and not has_ram:
        raise ValueError("--ram-bytes is for an Atari game with a checkpoint as its expert")
    if expert.recorded and (asked.expert_epsilon, asked.buffer_size) != (None, None):
        raise ValueError(f"{name} is used whole, with no --expert-epsilon or --buffer-size")
    check_memory(expert.buffer_bytes(size))
    print(f"Probing {checkpoint} on games of {name or 'the optimal policy'}", flush=True)
    return expert.fill(size, ram=has_ram)


def _shown(name: str, work: list[Any]) -> Iterator[Any]:
    with progress_bar(name, "{desc}: {percentage:3.0f}%, {remaining} left", len(work)) as bar:
        for each in work:
            yield each
            bar.update()


def _parser() -> Parser:
    parser = tool_parser("gradients", __doc__, ONE)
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

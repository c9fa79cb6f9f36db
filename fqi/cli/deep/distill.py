"""Teach a new network the policy of a saved actor."""

from collections.abc import Sequence

from fqi.checks import COUNT, POSITIVE
from fqi.cli.deep.tool import ONE, add_file, add_states, changes, made_by, outputs, tool_parser
from fqi.cli.flags import number


def main(arguments: Sequence[str]) -> int:
    parser = tool_parser("distill", __doc__, ONE)
    add_states(parser, "on which to imitate", required=True)
    add_file(parser, "--out", "the student's checkpoint", required=True)
    add = parser.add_argument
    add("--arch", metavar="NAME", help="the student's [the expert's]")
    add("--lr", type=number, default=5e-4, metavar="X", help="Adam's learning rate [0.0005]")
    asked = parser.parse(arguments)
    epochs, lr = COUNT.integer("epochs", asked.epochs), POSITIVE.number("lr", asked.lr)
    outputs(asked, ".pt")
    from fqi.deep.checkpoints import write_agent
    from fqi.deep.probes.actors import Actor, StateSet
    from fqi.deep.probes.distillation import compare, distill, new_student

    expert = Actor.load(asked.source, changes(asked), trust=asked.trust)
    student, states = new_student(expert, asked.arch), StateSet(asked.states, expert)
    before, _ = compare(expert, student, states)
    distill(expert, student, states, epochs=epochs, lr=lr)
    after, agreement = compare(expert, student, states)
    print(f"KL from {before:.3g} to {after:.3g}; the same greedy action in {agreement:.1%}")
    write_agent(asked.out, student.plan, 0, student.agent.get_state(), made_by=made_by(asked))
    print(f"Wrote {asked.out}")
    return 0

"""Learn which pixels or features a saved actor needs, and draw them."""

from collections.abc import Sequence

from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE
from fqi.cli.deep.tool import ONE, add_file, add_states, changes, outputs, tool_parser
from fqi.cli.flags import number


def main(arguments: Sequence[str]) -> int:
    parser = tool_parser("mask", __doc__, ONE)
    add_states(parser, "on which to learn the mask", required=True)
    add_file(parser, "--plot", "draw the masks", required=True)
    add = parser.add_argument
    add("--size-wt", type=number, default=1e-5, metavar="X", help="the cost of a pixel [1e-05]")
    add("--lr", type=number, default=1e-4, metavar="X", help="Adam's learning rate [0.0001]")
    asked = parser.parse(arguments)
    epochs, lr = COUNT.integer("epochs", asked.epochs), POSITIVE.number("lr", asked.lr)
    size_wt = NON_NEGATIVE.number("size_wt", asked.size_wt)
    outputs(asked)
    from fqi.analysis import write_figure
    from fqi.analysis.deep.masks import draw_masks
    from fqi.deep.probes.actors import Actor, StateSet
    from fqi.deep.probes.distillation import fit_masks

    actor = Actor.load(asked.source, changes(asked), trust=asked.trust)
    states = StateSet(asked.states, actor)
    try:
        found = fit_masks(actor, states, epochs=epochs, lr=lr, size_wt=size_wt)
    except ValueError as error:
        raise ValueError(f"{asked.source}: {error}") from None
    print(f"Mean mask {found.masks.mean():.3g}: KL {found.kl:.3g}; with 0, {found.kl_blank:.3g}")
    write_figure(draw_masks(found), asked.plot)
    print(f"Wrote {asked.plot}")
    return 0

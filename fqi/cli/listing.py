"""Show the environments, the weighting schemes and the other parts."""

from collections.abc import Sequence

from fqi.cli.flags import Parser
from fqi.deep.catalog import AGENTS
from fqi.envs import ENVIRONMENTS
from fqi.envs.features import FEATURES
from fqi.fitted.catalog import DATA, DIAGNOSTICS, LOSSES, OPERATORS, SCHEMES, STOPS

SECTIONS = {
    "Environments": ENVIRONMENTS,
    "Features": FEATURES,
    "Weighting schemes": SCHEMES,
    "Data": DATA,
    "Operators": OPERATORS,
    "Losses": LOSSES,
    "Stopping rules": STOPS,
    "More columns": DIAGNOSTICS,
    "Deep agents": AGENTS,
}
_MARKS = {"oracle": "uses Q*", "model": "uses the true transition probabilities"}


def main(arguments: Sequence[str]) -> int:
    Parser("list", __doc__).parse(arguments)
    sections = []
    for title, registry in SECTIONS.items():
        summaries = {
            f"{name}, {entry.alias}" if entry.alias else name: entry.summary
            + "".join(f" [{mark}]" for mark in _MARKS if mark in entry.traits)
            for name, entry in registry.builtins.items()
        }
        summaries |= {name: f"installed: {at}" for name, at in registry.entry_points().items()}
        lines = [f"  {name:28} {summary}" for name, summary in summaries.items()]
        usage = "fqi deep AGENT" if registry is AGENTS else f"--{registry.kind}"
        sections.append("\n".join([f"{title} ({usage})", *lines]))
    legend = "; ".join(f"[{mark}] {meaning}" for mark, meaning in _MARKS.items())
    print("\n\n".join([*sections, legend]))
    return 0

"""Show the environments and the weighting schemes."""

from collections.abc import Sequence

from fqi.cli.flags import Parser
from fqi.envs import ENVIRONMENTS
from fqi.fitted.catalog import SCHEMES

_SECTIONS = {"Environments": ENVIRONMENTS, "Weighting schemes": SCHEMES}


def main(arguments: Sequence[str]) -> int:
    Parser("list", __doc__).parse(arguments)
    sections = []
    for title, registry in _SECTIONS.items():
        summaries = {
            f"{name}, {entry.alias}" if entry.alias else name: entry.summary
            for name, entry in registry.builtins.items()
        }
        summaries |= {name: f"installed: {at}" for name, at in registry.entry_points().items()}
        lines = [f"  {name:28} {summary}" for name, summary in summaries.items()]
        sections.append("\n".join([f"{title} (--{registry.kind})", *lines]))
    print("\n\n".join(sections))
    return 0

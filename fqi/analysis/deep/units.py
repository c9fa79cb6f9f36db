"""What `env_steps` counts: steps of the environments, but for td-lambda its updates."""

from collections.abc import Iterable

from matplotlib.axes import Axes

from fqi.analysis.groups import title


def relabel_steps(axes: Axes, agents: Iterable[str]) -> None:
    """Correct the name of an axis of `env_steps`, if td-lambda is among these agents."""
    usual, drawn = title("env_steps"), {agent.partition("@")[0] for agent in agents}
    for axis in (axes.xaxis, axes.yaxis):
        if "td-lambda" in drawn and axis.get_label_text() == usual:
            axis.label.set_text("updates" if len(drawn) == 1 else f"{usual} (td-lambda: updates)")

"""The built-in parts by name, as plain data."""

from typing import Any

from fqi.registry import Entry, Registry


def _scheme(attribute: str, summary: str, alias: str | None = None, **presets: Any) -> Entry:
    return Entry(f"fqi.fitted.weighting:{attribute}", summary, presets, alias)


SCHEMES = Registry(
    "wscheme",
    "fqi.weighting",
    {
        "none": _scheme("none", "the data's own distribution; uniform with exact data"),
        "uniform": _scheme("uniform", "equal weight on all pairs"),
        "random": _scheme("random", "visitation of the uniform policy"),
        "pi": _scheme("pi", "visitation of the current policy"),
        "pi*": _scheme("pi_star", "visitation of the policy of Q*", alias="pi_star"),
        "pi*proj": _scheme(
            "pi_star_proj", "visitation of the policy of Proj(Q*)", alias="pi_star_proj"
        ),
        "buffer": _scheme("Buffer", "mean of the last n pi weights: buffer(size=n)"),
        "buffer10": _scheme("Buffer", "mean of the last 10 pi weights", size=10),
        "buffer_infinite": _scheme("Buffer", "mean of all pi weights so far", size=None),
        "online": _scheme("pi", "visitation of the policy as it is being fitted", every=5),
        "robust_prioritized": _scheme("robust_prioritized", "the Bellman error |Q - Y|", every=5),
        "robust_adversarial": _scheme(
            "Adversary", "visitation of an adversary that is paid |Q - Y|", every=5
        ),
        "robust_adversarial_fast": _scheme(
            "Adversary", "the same, refreshed every 10 steps instead of 5", every=10
        ),
        "robust_adversarial_averaged": _scheme(
            "AveragedAdversary", "mean of the adversary's weights in this projection", every=5
        ),
    },
)

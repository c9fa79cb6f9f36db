"""Checkpoints of version 1, read so that the agent is rebuilt as it was trained.

Such a checkpoint holds every setting that existed then, so a changed default needs nothing here.
"""

from collections.abc import Mapping
from typing import Any

VERSION_1_DISCOUNT = 0.99  # where neither the run nor its MDP stated one

_DQN = {"optimizer_eps": 1e-8, "max_grad_norm": 0.0}
_ACTOR_CRITIC = {"normalize_returns": False, "anneal": False}
# For each built-in agent: the settings that were added since, with the values that it had then.
_ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": _DQN,
    "c51": _DQN,
    "qrdqn": _DQN,
    "rainbow": _DQN,
    "a2c": _ACTOR_CRITIC,
    "a3c": _ACTOR_CRITIC,
    "a3c-grad": _ACTOR_CRITIC,
    "elastic": _ACTOR_CRITIC | {"optimizer": "sgd", "ent_wt": 0.0},
}


def settings_of_version_1(agent: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's settings for the agent that version 1 made of the `stored` ones."""
    return _ADDED_SETTINGS.get(agent, {}) | dict(stored)


def from_version_1(content: Mapping[str, Any]) -> dict[str, Any]:
    """`legacy` stands for what no setting says: see `Problem`. The discount may still be None."""
    settings = settings_of_version_1(content["agent"], content["settings"])
    return {**content, "settings": settings, "legacy": True}

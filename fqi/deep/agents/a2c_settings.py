"""A2C's settings. The defaults are those for images."""

from dataclasses import dataclass
from typing import Any

from fqi.checks import FRACTION, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.agents.imitation import DEMONSTRATIONS, ImitationSettings
from fqi.deep.settings import as_input
from fqi.deep.trajectories import trajectories_file
from fqi.fields import one_of, setting

_ADAPTIVE = "--optimizer rmsprop or adam", lambda settings: settings.optimizer != "sgd"
_RMSPROP = "--optimizer rmsprop", lambda settings: settings.optimizer == "rmsprop"
_SGD = "--optimizer sgd", lambda settings: settings.optimizer == "sgd"
_LEARNING = "--update step", lambda settings: settings.update == "step"
_UPDATING = "--update step or dry", lambda settings: settings.update != "none"
_PREDICTING = "--predict-frames", lambda settings: settings.predict_frames


@dataclass(frozen=True, kw_only=True)
class A2CSettings(ImitationSettings):
    n_steps: int = setting(5, "steps of each env in an update", Interval(1, 10**4).integer)
    td_lambda: float = setting(1.0, "λ: 1 gives n-step returns, and less GAE", FRACTION.number)
    value_wt: float = setting(0.5, "the weight of the critic's loss", NON_NEGATIVE.number)
    ent_wt: float = setting(0.01, "the weight of the entropy bonus", NON_NEGATIVE.number)
    max_grad_norm: float = setting(0.5, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    normalize_returns: bool = setting(False, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(False, "the learning rate and --ent-wt fall over the run", switch)

    optimizer: str = setting("rmsprop", "rmsprop, adam or sgd", one_of("rmsprop", "adam", "sgd"))
    lr: float = setting(7e-4, "the learning rate", POSITIVE.number)
    optimizer_eps: float = setting(
        1e-5, "added to the denominator", POSITIVE.number, only_with=_ADAPTIVE
    )
    rmsprop_alpha: float = setting(
        0.99, "the decay of the mean square", FRACTION.number, only_with=_RMSPROP
    )
    momentum: float = setting(0.1, "SGD's momentum", FRACTION.number, only_with=_SGD)

    update: str = setting(
        "step", "step; dry discards each gradient; none only acts", one_of("step", "dry", "none")
    )
    demonstrations: Any = as_input(
        trajectories_file, setting(None, DEMONSTRATIONS, only_with=_LEARNING)
    )
    max_advantage: float = setting(
        0.0,
        "clamp the actor's advantage to this; 0 never",
        NON_NEGATIVE.number,
        only_with=_UPDATING,
    )
    trajectory_mask: bool = setting(
        False, "hide half of the actor's features for an episode at a time", switch
    )
    predict_frames: bool = setting(
        False, "also predict the next frame, and seek its errors", switch, only_with=_UPDATING
    )
    prediction_wt: float = setting(
        1e-4, "the weight of that error in the loss", NON_NEGATIVE.number, only_with=_PREDICTING
    )
    curiosity_wt: float = setting(
        1e-4, "its weight in the actor's advantage", NON_NEGATIVE.number, only_with=_PREDICTING
    )

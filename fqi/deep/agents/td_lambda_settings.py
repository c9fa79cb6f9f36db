"""The settings of TD(λ) evaluation. The defaults are those for images."""

from dataclasses import dataclass
from typing import Any

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, switch
from fqi.deep.probes.experts import EPSILON, expert_file, is_recording
from fqi.deep.settings import Settings, as_input, unread
from fqi.fields import BATCH_SIZES, STEPS, one_of, setting

_PLAYED = "an expert that is not a file of trajectories", lambda it: not is_recording(it.expert)
_CHECKPOINT = "a checkpoint as --expert", lambda it: it.expert and not is_recording(it.expert)
_SGD = "--optimizer sgd", lambda it: it.optimizer == "sgd"


@dataclass(frozen=True, kw_only=True)
class TDLambdaSettings(Settings):
    steps: int = setting(500_000, "updates", COUNT.integer)
    num_envs: int = unread("num_envs")
    stop_return: float | None = unread("stop_return")
    eval_period_steps: int = unread("eval_period_steps")
    eval_episodes: int = unread("eval_episodes")
    eval_epsilon: float = unread("eval_epsilon")

    expert: Any = as_input(
        expert_file,
        setting(None, "a checkpoint or trajectories; by default an MDP's optimal policy"),
    )
    trust: bool = setting(
        False, "run the Python files that the expert names", switch, only_with=_CHECKPOINT
    )
    expert_epsilon: float = setting(
        EPSILON, "the expert's share of random actions", FRACTION.number, only_with=_PLAYED
    )
    buffer_size: int = setting(
        500_000, "steps to play, and then the rest of the game", COUNT.integer, only_with=_PLAYED
    )

    td_lambda: float = setting(0.9, "λ: 0 is one-step TD, and 1 Monte Carlo", FRACTION.number)
    target_period_updates: int = setting(10_000, "updates per refresh of targets", COUNT.integer)
    loss: str = setting("square_or_abs", "square_or_abs or mse", one_of("square_or_abs", "mse"))
    optimizer: str = setting("adam", "adam, rmsprop or sgd", one_of("adam", "rmsprop", "sgd"))
    lr: float = setting(2.5e-4, "the learning rate", POSITIVE.number)
    momentum: float = setting(0.9, "SGD's momentum", FRACTION.number, only_with=_SGD)
    weight_decay: float = setting(1e-4, "times a weight, joins its gradient", NON_NEGATIVE.number)
    batch_size: int = setting(32, "steps in an update", BATCH_SIZES.integer)
    probe_period_updates: int = setting(
        1000, "updates per measurement of the gain; 0 measures nothing", STEPS.integer
    )

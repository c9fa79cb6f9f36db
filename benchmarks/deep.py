"""DQN and A2C against Stable-Baselines3 on Pong: `python -m benchmarks.deep [ROUNDS]`.

Both sides have the Nature CNN, the same numbers of environments, batch size, update ratio, loss and
kind of optimiser, and may use every core. DQN is timed after its warm-up, at its final ε.
Stable-Baselines3 has its usual Atari set-up, make_atari_env and VecFrameStack, with its games once
in the same process and once in processes of their own; the faster counts. Its Adam is not fused,
and it clips DQN's gradient. fqi is timed through fqi.deep.run, so it writes no checkpoints.
"""

import statistics
import sys
import time

import ale_py  # noqa: F401 (it registers the games)
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from benchmarks import timing
from fqi import deep
from fqi.system import usable_cores

_UNTIMED_STEPS, _WARMUP_STEPS = 160, 128
_DQN_STEPS, _A2C_STEPS = 320, 1600


def _pong(count: int, in_processes: bool) -> VecEnv:
    apart = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    games = make_atari_env("PongNoFrameskip-v4", count, seed=0, **(apart if in_processes else {}))
    return VecFrameStack(games, 4)


def _peer_dqn(in_processes: bool) -> BaseAlgorithm:
    """Each step of its four environments is followed by one update, as in fqi."""
    epsilon = {"exploration_initial_eps": 0.02, "exploration_final_eps": 0.02}
    replay = {"buffer_size": 10_000, "learning_starts": _WARMUP_STEPS, "batch_size": 32}
    updates = {"train_freq": 1, "target_update_interval": 4000}
    return sb3.DQN(
        "CnnPolicy", _pong(4, in_processes), device="cpu", **epsilon, **replay, **updates
    )


def _peer_a2c(in_processes: bool) -> BaseAlgorithm:
    return sb3.A2C("CnnPolicy", _pong(16, in_processes), n_steps=5, ent_coef=0.01, device="cpu")


def peer_speed(model: BaseAlgorithm, steps: int) -> float:
    """Steps a second after the first few updates."""
    model.learn(_UNTIMED_STEPS)
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    model.env.close()
    return steps / seconds


def our_speed(agent: str, steps: int, **settings: float) -> float:
    """The same, from the log."""
    fixed = {"env": "atari:pong", "device": "cpu", "eval_episodes": 0}
    result = deep.run(
        agent, steps=_UNTIMED_STEPS + steps, log_period_steps=_UNTIMED_STEPS, **fixed, **settings
    )
    return statistics.harmonic_mean(result.progress.steps_per_second[1:])


def main(rounds: str = "3") -> None:
    torch.set_num_threads(usable_cores())
    dqn = {"warmup_steps": _WARMUP_STEPS, "epsilon_start": 0.02, "loss": "huber"}
    dqn |= {"max_grad_norm": 0}
    cases = {"dqn": (_peer_dqn, _DQN_STEPS, dqn), "a2c": (_peer_a2c, _A2C_STEPS, {})}
    rows = []
    for agent, (make, steps, settings) in cases.items():
        speeds = [
            [
                *(peer_speed(make(x), steps) for x in (False, True)),
                our_speed(agent, steps, **settings),
            ]
            for _ in range(int(rounds))
        ]
        *theirs, ours = zip(*speeds, strict=True)
        ratio = timing.ratio(ours, list(map(max, *theirs)), ".2f")
        medians = [round(statistics.median(side)) for side in zip(*speeds, strict=True)]
        rows.append([agent, *medians, ratio])
    print(f"steps a second on {usable_cores()} cores; Stable-Baselines3 {sb3.__version__}")
    timing.print_table(rows, ["Agent", "Peer", "Peer, with processes", "fqi", "Ratio"])


if __name__ == "__main__":
    main(*sys.argv[1:2])

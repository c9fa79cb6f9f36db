"""What A2C learns, against Stable-Baselines3's: `python -m benchmarks.learning [fqi] [peer]`.

Each side has its own defaults, and both have the same steps and discount. The peer plays in eight
environments. On CartPole the score is the mean of the last 100 games. On a map it is the exact
return of the greedy policy, over the optimal one: 0 for standing still, and 1 for the shortest way.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

import fqi
from benchmarks import timing
from fqi import deep
from fqi.gym import MDPEnv

_STEPS = 300_000
_CARTPOLE, _CARTPOLE_SEEDS, _MAP_SEEDS = "CartPole-v1", range(5), range(2)
_PEER_ENVS = 8

# In each, the only way to the reward has lava beside it.
MAPS = {
    "corner": "S..#R\n...#.\n.....\n...L.",
    "gap": "S.L..\n..L.R\n.....\n..L..",
    "bridge": ".LLL.\nS...R\n.LLL.\n#####",
    "lava_bridge": (Path(__file__).parents[1] / "envs" / "lava_bridge.txt").read_text(),
}


def load_map(text: str) -> fqi.MDP:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "map.txt"
        path.write_text(text)
        return fqi.load_mdp(path)


def share_of_optimum(mdp: fqi.MDP, actions: np.ndarray) -> float:
    """Maps have no noise, so one game gives a policy's return."""
    optimal = fqi.solve(mdp).q.argmax(axis=1)
    return _play(mdp, actions) / _play(mdp, optimal)


def _play(mdp: fqi.MDP, actions: np.ndarray) -> float:
    env, total = MDPEnv(mdp), 0.0
    state, _ = env.reset(seed=0)
    for _ in range(mdp.horizon):
        state, reward, *_ = env.step(actions[state])
        total += reward
    return total


def peer_on_cartpole(seed: int) -> float:
    envs = make_vec_env(partial(gymnasium.make, _CARTPOLE), _PEER_ENVS, seed=seed)
    model = sb3.A2C("MlpPolicy", envs, seed=seed, device="cpu").learn(_STEPS)
    return statistics.mean(game["r"] for game in model.ep_info_buffer)


def fqi_on_cartpole(seed: int) -> float:
    result = deep.run("a2c", env=f"gym:{_CARTPOLE}", steps=_STEPS, seed=seed)
    return float(result.progress.returns.iloc[-1])


def peer_on_map(mdp: fqi.MDP, seed: int) -> float:
    envs = make_vec_env(partial(MDPEnv, mdp), _PEER_ENVS, seed=seed)
    model = sb3.A2C("MlpPolicy", envs, gamma=mdp.discount, seed=seed, device="cpu")
    model.learn(_STEPS)
    actions, _ = model.predict(np.arange(mdp.num_states), deterministic=True)
    return share_of_optimum(mdp, actions)


def fqi_on_map(mdp: fqi.MDP, seed: int) -> float:
    agent = deep.run("a2c", env=mdp, steps=_STEPS, seed=seed).agent
    return share_of_optimum(mdp, agent.act(np.arange(mdp.num_states), greedy=True))


_SIDES = {"fqi": (fqi_on_cartpole, fqi_on_map), "peer": (peer_on_cartpole, peer_on_map)}


def main(*sides: str) -> None:
    torch.set_num_threads(1)
    rows = []
    for side in sides or _SIDES:
        on_cartpole, on_map = _SIDES[side]
        scores = [on_cartpole(seed) for seed in _CARTPOLE_SEEDS]
        rows.append(_row("CartPole", side, scores, ".0f"))
        for name, text in MAPS.items():
            scores = [on_map(load_map(text), seed) for seed in _MAP_SEEDS]
            rows.append(_row(name, side, scores, ".2f"))
    print(f"Stable-Baselines3 {sb3.__version__}")
    timing.print_table(sorted(rows), ["Task", "A2C of", "Each seed", "Mean"])


def _row(task: str, side: str, scores: list[float], style: str) -> list[str]:
    each = ", ".join(format(score, style) for score in scores)
    print(f"{task}, {side}: {each}", file=sys.stderr)
    return [task, side, each, format(statistics.mean(scores), style)]


if __name__ == "__main__":
    main(*sys.argv[1:])

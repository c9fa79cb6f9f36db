"""Run folders written by hand, so that every number in them is known."""

import json

import pandas as pd
from matplotlib.figure import Figure


def write_log(folder, params, columns, status="finished", params_file="params.json"):
    folder.mkdir(parents=True)
    (folder / params_file).write_text(json.dumps(params))
    pd.DataFrame(columns).to_csv(folder / "progress.csv", index=False, na_rep="nan")
    if status:
        (folder / "result.json").write_text(json.dumps({"status": status}))
    return folder


def write_run(root, scores=(), status="finished", logs=(), **params):
    """An FQI run with these normalised returns."""
    names = ("returns_normalized", "returns_normalized_50_step_mean")
    columns = {"step": range(len(scores))} | dict.fromkeys(names, scores) | dict(logs)
    return write_log(_next(root), {"env": "e", "wscheme": "w", "seed": 0} | params, columns, status)


def write_deep(root, returns, every=1000, logs=(), **params):
    steps = [every * (i + 1) for i in range(len(returns))]
    columns = {"env_steps": steps, "episodes": 1, "returns": returns, "steps_per_second": 9.0}
    settings = {"agent": "dqn", "env": "e", "seed": 0, "steps": 4000, "log_period_steps": None}
    settings |= params
    return write_log(_next(root), settings, columns | dict(logs))


def write_rllab(root, returns, **variant):
    columns = {"Iteration": range(1, len(returns) + 1), "MaxReturn": 99, "AverageReturn": returns}
    return write_log(_next(root), variant, columns, None, "variant.json")


def write_mixture(root):
    """FQI, deep and rllab runs in one folder, with one of each mishap."""
    for seed in range(2):
        write_run(root, [0, 0.5 + seed / 2], logs={"q_error_rms": [9, 1]}, seed=seed)
        exact = {"returns_normalized": [0, 0.25], "q_error_max": [3, 2], "q_error_rms": [2, 1]}
        write_deep(root, [float("nan"), 5], logs=exact, seed=seed, lr=1e-4)
        write_deep(root, [-21, 10 * seed], env="atari:pong", seed=seed, lr=1e-4)
        write_deep(root, [-21, -20], env="atari:pong", seed=seed, agent="a2c", lr=7e-4)
        write_rllab(root, [1, 7 + seed], env_name="Hopper", seed=seed, exp_name=f"x{seed}")
    write_run(root, [0.1, float("nan")], "diverged", wscheme="pi")
    write_run(root, [], "failed", wscheme="pi", seed=1)
    write_run(root, [0.3], None, wscheme="pi", seed=2)


def new_axes():
    return Figure(figsize=(3.25, 2.6), layout="constrained").add_subplot()


def note(axes):
    """The grey text under the axes."""
    return " ".join(axes.texts[-1].get_text().split())


def _next(root):
    return root / f"run{len(list(root.glob('run*'))):03}"

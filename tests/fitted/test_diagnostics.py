import numpy as np
import pytest
from scipy import optimize, stats

import fqi

from dense import random_problem
from examples import from_rows

HEADER = """
step compute_backup_time pre_project_time project_time eval_policy_time returns returns_normalized
returns_expert returns_random returns_optimal q_error_max q_error_rms q_bias diverged project_loss
fit_steps fit_q_value_mean fit_qvalue_weighted_mean target_q_value_mean fit_error_rms
sampling_error_rms propagated_error_rms weight_entropy weight_entropy_normalized
distributional_shift_tv distributional_shift_old_loss distributional_shift_new_loss
distributional_shift_diff_loss distributional_shift_abs_diff_loss returns_50_step_mean
returns_normalized_50_step_mean tq_q*_diff_mean tq_q*_diff_max tq_q*_diff_min tq_q*_diff_abs_mean
tq_q*_diff_abs_max tq_q*_diff_abs_min iteration_time
"""


def test_the_header():
    result = fqi.run(fqi.Settings(env="cliffwalk", iterations=1))
    assert list(result.progress.columns) == HEADER.split()


def three(name, values):
    return {f"{name}_mean": values.mean(), f"{name}_max": values.max(), f"{name}_min": values.min()}


def test_every_column_against_its_definition():
    problem, proj, first_weights = random_problem(3, ends=True, forbids=True), [], []
    problem.P[:, :, 0], problem.initial = 0, np.eye(11)[1]  # nothing reaches state 0

    def scheme(ctx):
        proj.append(ctx.q_star_proj)
        weights = np.abs(ctx.q - ctx.target)
        first_weights.extend([weights] * (ctx.fit_step == 0))
        return weights

    scheme.every = 5
    mdp = problem.mdp()
    settings = {"iterations": 2, "max_project_steps": 20, "snapshot_every": 1, "stop": "none"}
    result = fqi.run(fqi.Settings(env=mdp, arch="2", wscheme=scheme, ent_wt=0.1, **settings))
    (q0, q), (y0, y), (w0, w) = (result.snapshots[key] for key in ("q", "target", "weights"))
    q_star = np.where(mdp.allowed, problem.q_star(0.1), 0)
    scored = mdp.allowed & mdp.reachable[:, None]
    assert not scored[0].any()

    def returns(table, ent_wt=0.1):
        return problem.expected_return(problem.policy(table, ent_wt))

    def rms(table):
        return np.sqrt(np.mean(table[scored] ** 2))

    old, new = ((weights * (q0 - y0) ** 2).sum() for weights in (w0, w))
    entropy = stats.entropy(first_weights[1].ravel())
    random, gain = returns(0 * q), returns(q_star) - returns(0 * q)
    expected = {
        "step": 1,
        "diverged": 0,
        "fit_steps": 20,
        "returns": returns(q),
        "returns_expert": returns(q_star),
        "returns_random": random,
        "returns_optimal": fqi.solve_horizon(mdp.replace(discount=1)).v[0] @ mdp.initial,
        "returns_normalized": (returns(q) - random) / gain,
        "returns_50_step_mean": (returns(q0) + returns(q)) / 2,
        "returns_normalized_50_step_mean": ((returns(q0) + returns(q)) / 2 - random) / gain,
        "q_error_max": np.abs(q - q_star)[scored].max(),
        "q_error_rms": rms(q - q_star),
        "q_bias": (q - q_star)[scored].mean(),
        "project_loss": (w * (q - y) ** 2).sum(),
        "fit_q_value_mean": q[scored].mean(),
        "fit_qvalue_weighted_mean": (w * q).sum(),
        "target_q_value_mean": y[scored].mean(),
        "fit_error_rms": rms(q - y),
        "sampling_error_rms": 0,
        "propagated_error_rms": rms(y - q_star),
        "weight_entropy": entropy,
        "weight_entropy_normalized": entropy / np.log(mdp.allowed.sum()),
        "distributional_shift_tv": np.abs(w - w0).sum() / 2,
        "distributional_shift_old_loss": old,
        "distributional_shift_new_loss": new,
        "distributional_shift_diff_loss": new - old,
        "distributional_shift_abs_diff_loss": abs(new - old),
        **three("tq_q*_diff", (y - q_star)[scored]),
        **three("tq_q*_diff_abs", np.abs(y - q_star)[scored]),
        **three("q*_proj_diff", (q - proj[0])[scored]),
        **three("q*_proj_diff_abs", np.abs(q - proj[0])[scored]),
        **three("ground_truth_error", np.abs(q_star - proj[0])[scored]),
    }
    logged = result.progress.filter(regex="^(?!.*time)")
    assert logged.iloc[1].to_dict() == pytest.approx(expected, abs=1e-8)
    assert logged.filter(like="shift").iloc[0].isna().all()


def best_fit_errors(env, arch):
    settings = fqi.Settings(env=env, arch=arch, iterations=1, log_proj_qstar=True)
    return fqi.run(settings).progress.filter(like="ground_truth_error").iloc[0]


def test_the_best_fit_is_exact_for_a_table_and_improves_with_width():
    table, wide, narrow = (best_fit_errors("cliffwalk", a) for a in ("tabular", "32x32", "1"))
    assert table.max() == 0
    assert wide.max() < 0.01 < narrow.max()


@pytest.mark.filterwarnings("ignore:.*returns_normalized is nan")
@pytest.mark.parametrize("arch", ["linear", "4"])
def test_the_best_fit_is_an_l3_fit(arch):
    """With one feature that never varies, any network is a constant."""
    q_star = np.array([0, 0, 0, 0, 3.0])
    mdp = from_rows([(s, 0, -1, 1) for s in range(5)], q_star[:, None], features=np.ones((5, 1)))
    best = optimize.minimize_scalar(lambda c: (np.abs(q_star - c) ** 3).sum()).x
    assert best_fit_errors(mdp, arch).ground_truth_error_min == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("scales", "rank"), [([1, 1, 1], 3), ([100, 2, 0.5], 2), ([100, 0.5, 0], 1), ([0, 0, 0], 0)]
)
def test_effective_rank(scales, rank):
    features = stats.ortho_group.rvs(11, random_state=0)[:, :3] * scales
    mdp = random_problem(3).mdp(features=features)
    settings = fqi.Settings(env=mdp, arch="linear", iterations=1, diagnostic="effective_rank")
    assert fqi.run(settings).progress.effective_rank[0] == rank


def test_policy_churn():
    """Value iteration on cliffwalk settles one more state in each iteration, from the goal back."""
    solved = {"env": "cliffwalk", "arch": "tabular", "optimizer": "lstsq", "snapshot_every": 1}
    result = fqi.run(fqi.Settings(**solved, iterations=40, diagnostic="policy_churn"))
    greedy = result.snapshots["q"].argmax(axis=2)
    churn = (greedy[1:] != greedy[:-1]).mean(axis=1)
    assert list(result.progress.policy_churn[1:]) == list(churn)
    assert churn.max() > 0 == churn[-1]


def test_a_users_columns():
    def largest(ctx):
        return ctx.q.max()

    diagnostics = [largest, lambda ctx: {"next": ctx.iteration + 1, "note": "fine"}]
    result = fqi.run(fqi.Settings(env="cliffwalk", iterations=2, diagnostic=diagnostics))
    assert list(result.progress.iloc[1][["largest", "next", "note"]]) == [result.q.max(), 2, "fine"]

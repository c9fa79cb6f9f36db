import math

import pandas as pd

import fqi
from fqi.analysis.summary import format_summary, summary_tables
from fqi.cli.sweeps import summarise

from folders import write_mixture, write_rllab, write_run


def printed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_every_run_is_counted(tmp_path):
    write_run(tmp_path, [0, 1.0], seed=0)
    write_run(tmp_path, [0.5, math.nan], "diverged", seed=1)
    write_run(tmp_path, [], "failed", seed=2)
    write_run(tmp_path, [0.1], None, seed=3)
    results = fqi.load_results(tmp_path)
    sizes = results.groupby("status").size()
    assert sizes.to_dict() == {"finished": 2, "diverged": 2, "failed": 1, "unfinished": 1}
    header, _, row, *_ = printed(format_summary(results))
    assert header.endswith("diverged failed unfinished")
    assert row == "e w 4 0.75 (0.50 to 1.00) nan 1 1 1"


def test_groups_show_only_what_tells_them_apart(tmp_path):
    write_run(tmp_path, arch="16x16", lr=1, horizon=5)
    write_run(tmp_path, arch="4x4", lr=1, horizon=5)
    write_run(tmp_path, arch="4x4", lr=1, horizon=9, env="x/f.npz", env_digest="aaaaaaaa")
    write_run(tmp_path, arch="4x4", lr=1, horizon=9, env="x/f.npz", env_digest="bbbbbbbb")
    (table,) = summary_tables(fqi.load_results(tmp_path))
    assert [tuple(row[: table.headers.index("seeds")]) for row in table.rows] == [
        ("e", "w", "4x4"),
        ("e", "w", "16x16"),
        ("f.npz@aaaaaa", "w", "4x4"),
        ("f.npz@bbbbbb", "w", "4x4"),
    ]


def test_a_long_table_is_pooled_and_says_so(tmp_path):
    for lr in range(101):
        write_run(tmp_path, [lr], lr=lr)
    _, _, row, *_, last = printed(format_summary(fqi.load_results(tmp_path)))
    assert row == "e w 1 101 50.00 nan"
    assert last.startswith("Each row pools lr")


def test_fqi_deep_and_other_runs_share_a_folder(tmp_path, capsys):
    write_mixture(tmp_path)
    summarise(tmp_path)
    assert {
        "e w 2 0.75 (0.50 to 1.00) nan 0 0 0",
        "atari:pong a2c 2 -20 (-20 to -20) nan nan 2,000",
        "atari:pong dqn 2 5 (0 to 10) nan nan 2,000",
        "e dqn 2 5 (5 to 5) 0.25 (0.25 to 0.25) 2 2,000",
        "Hopper 2 7.5 (7 to 8)",
    } <= set(printed(capsys.readouterr().out))
    summary = pd.read_csv(tmp_path / "summary.csv").set_index("run")
    assert len(summary) == 13
    assert list(summary.loc["run007", ["agent", "returns", "env_steps"]]) == ["dqn", 10, 2000]
    assert list(summary.loc["run011", ["status", "iterations_logged"]]) == ["failed", 0]
    assert (tmp_path / "returns.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_needs_no_column_of_kinds(tmp_path):
    write_mixture(tmp_path)
    results = fqi.load_results(tmp_path)
    kinds = results.groupby("run").kind.first()
    assert list(kinds[["run000", "run001", "run004"]]) == ["fitted", "deep", "other"]
    without = results.drop(columns="kind")
    joined = pd.concat([without[without.seed == 0], results[results.seed != 0]], ignore_index=True)
    assert format_summary(without) == format_summary(joined) == format_summary(results)


def test_a_users_own_kind_is_a_setting_like_any_other(tmp_path):
    for score, kind in enumerate(["deep", "wide"]):
        write_rllab(tmp_path, [score], env_name="Hopper", seed=0, kind=kind)
    results = fqi.load_results(tmp_path)
    assert list(results.kind_setting) == ["deep", "wide"]
    renamed = results.drop(columns="kind").rename(columns={"kind_setting": "kind"})
    for table in (results, renamed):
        assert {"Hopper deep 1 0", "Hopper wide 1 1"} <= set(printed(format_summary(table)))


def test_another_loggers_run_that_stopped_early_shows(tmp_path):
    write_rllab(tmp_path, [0, 0, 4], env_name="Hopper", seed=0)
    write_rllab(tmp_path, [2], env_name="Hopper", seed=1)
    assert "Hopper 2 3 (2 to 4) 2 (1 to 3)" in printed(format_summary(fqi.load_results(tmp_path)))


def test_a_folder_in_which_every_run_failed(tmp_path, capsys):
    write_run(tmp_path, [], "failed")
    summarise(tmp_path)
    assert "e w 1 nan nan 1" in printed(capsys.readouterr().out)

import contextlib
import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fqi
from fqi import analysis
from fqi.run_folder import read_result

from examples import ROOT
from folders import write_deep, write_log, write_rllab, write_run


def test_many_files_read_together_are_what_each_is_alone(tmp_path):
    rng = np.random.default_rng(0)
    for seed in range(140):  # more than a batch, with three headers among them
        scores = rng.random(rng.integers(1, 5))
        extra = [{}, {"loss": scores * 2}, {"word": ['a,"b"\nc'] * len(scores)}][seed % 3]
        write_run(tmp_path, scores, logs=extra, seed=seed)
    results = fqi.load_results(tmp_path)
    alone = pd.concat(map(pd.read_csv, sorted(tmp_path.glob("*/progress.csv"))), ignore_index=True)
    pd.testing.assert_frame_equal(results[list(alone)], alone)
    assert " ".join(list(results)[:9]) == (
        "run status env wscheme seed kind automatic settings step"
    )
    assert list(results.seed) == [int(run[3:]) for run in results.run]


def test_an_interrupted_run_keeps_its_whole_rows(tmp_path):
    with (write_run(tmp_path, [0.25], None) / "progress.csv").open("a") as log:
        log.write("1,0.5,0.")
    (write_run(tmp_path, [], None) / "progress.csv").unlink()
    (write_run(tmp_path, [], "failed") / "progress.csv").write_text("step,retu")
    results = fqi.load_results(tmp_path)
    assert list(results.status) == ["unfinished", "unfinished", "failed"]
    assert_array_equal(results.returns_normalized, [0.25, math.nan, math.nan])


def test_an_rllab_tree(tmp_path):
    variant = {"env_name": "Hopper", "algo": {"lr": 0.1, "sizes": [8, 8]}}
    run = write_rllab(tmp_path / "2019/trpo", [1, 2], **variant)
    (run / "params.json").write_text(
        json.dumps({"seed": 7, "args_data": "gAN9", "algo": {"lr": 9}})
    )
    row = fqi.load_results(tmp_path).iloc[-1]
    assert row.to_dict() == {
        "kind": "other",
        "run": "2019/trpo/run000",
        "status": "unknown",
        "seed": 7,
        "algo.lr": 0.1,
        "algo.sizes": "[8, 8]",
        "env": "Hopper",
        "automatic": "",
        "settings": '["seed", "algo.lr", "algo.sizes", "env"]',
        "step": 2,
        "Iteration": 2,
        "MaxReturn": 99,
        "AverageReturn": 2,
    }


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("Epoch,x\n5,1\n6,\n7,3\n", [5, 6, 7]),
        ("Itr,x,\n0,1,\n1,n/a,\n2,3,\n", [0, 1, 2]),
        ("x,y\r\n1,0\r\n,0\r\n3,0", [0, 1, 2]),
        ("\ufeffitr, x \n0, 1\n\n1, \n\ufeffitr, x \n2, 3\n,\n3", [0, 1, 2]),
    ],
)
def test_other_loggers_habits(tmp_path, text, steps):
    (tmp_path / "progress.csv").write_bytes(text.encode())
    results = fqi.load_results(tmp_path)
    assert list(results.step) == steps
    assert_array_equal(results.x, [1, math.nan, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1;2\n", "must be separated by commas"),
        ("My runs,,\nx,y,z\n1,2,3\n", "first line must name every column"),
        ("My runs\nx,y\n1,2\n", "more cells than its first line has names"),
    ],
)
def test_a_log_in_another_form_is_not_misread(tmp_path, text, message):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.warns(UserWarning, match=f"progress.csv: .*{message}"):
        assert list(fqi.load_results(tmp_path))[-1] == "step"


def test_stray_text_in_a_column_is_refused_when_it_is_used(tmp_path):
    write_run(tmp_path, [1, "1,200"])
    with pytest.raises(ValueError, match="among its numbers, such as '1,200' in run run000"):
        analysis.aggregate(fqi.load_results(tmp_path), "returns_normalized")


@pytest.mark.parametrize("clock", ["Epoch", "time/total_timesteps"])
@pytest.mark.parametrize(
    ("rows", "final", "message"),
    [
        ("2,9 0,1 1,5", 9, None),  # sorted
        ("0,1 1,5 1,4 0,1 1,5 2,9", 9, None),  # resumed
        ("0,1 1,5 2,9 mean,5", 9, "leaving out 1 rows that have no"),
        ("0,1 1,5 2,9 ,5", 9, "leaving out 1 rows that have no"),
        ("0,1 1,5 2,9 1.0,5", math.nan, "its last row has .* 1, after 2"),
        ("0,1 1,5 0.5,3", math.nan, "its last row has .* 0.5, after 1"),
    ],
)
def test_a_final_value_is_from_the_end_of_another_loggers_run(
    tmp_path, clock, rows, final, message
):
    for name, lines in (("a", rows.split()), ("b", ["0,2", "1,3"])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "progress.csv").write_text("\n".join([f"{clock},x", *lines, ""]))
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        results = fqi.load_results(tmp_path)
    assert_array_equal(analysis.aggregate(results, "x").value, [final, 3])


def test_joined_tables_keep_their_settings_apart(tmp_path):
    write_deep(tmp_path / "first", [0, 1], agent="a2c").rename(tmp_path / "first/a2c")
    for score, double in ((2, False), (4, True)):
        write_deep(tmp_path / "second", [0, score], double=double)
    first, second = (fqi.load_results(tmp_path / name) for name in ("first", "second"))
    joined = pd.concat([first, second])
    assert list(analysis.aggregate(joined, "returns").value) == [1, 2, 4]
    write_deep(tmp_path / "third", [0, 9], double=True)
    with pytest.raises(ValueError, match="two runs with different settings are named 'run000'"):
        analysis.aggregate(pd.concat([second, fqi.load_results(tmp_path / "third")]), "returns")


def test_a_deep_run_counts_its_rows(tmp_path):
    write_deep(tmp_path, [math.nan, 2])
    assert fqi.load_results(tmp_path)[["step", "env_steps"]].to_numpy().tolist() == [
        [0, 1000],
        [1, 2000],
    ]


def test_names_that_clash_are_kept_apart(tmp_path):
    write_log(tmp_path / "a", {"lr": 1, "status": "new", "step": 3}, {"lr": [2], "run": [4]})
    row = fqi.load_results(tmp_path).iloc[0]
    assert list(row[["lr", "lr_logged", "step_setting", "step", "run_logged"]]) == [1, 2, 3, 0, 4]
    assert (row.run, row.status, row.status_setting) == ("a", "unknown", "new")


def test_a_damaged_or_newer_run_is_pointed_out(tmp_path):
    a, b, c, _ = (write_run(tmp_path, [1]) for _ in range(4))
    (a / "params.json").write_text("{")
    (b / "result.json").write_text('{"format_version": 99}')
    with (c / "progress.csv").open("a") as log:
        log.write("1,2,3,4,5\n")
    with pytest.warns(UserWarning, match="damaged|upgrade fqi|cannot read .*run002") as caught:
        results = fqi.load_results(tmp_path)
    assert len(caught) == 3
    assert list(results.run) == ["run002", "run003"]
    assert_array_equal(results.returns_normalized, [math.nan, 1])
    with pytest.raises(ValueError, match="holds no runs"):
        fqi.load_results(tmp_path / "missing")


def test_a_damaged_result_is_pointed_out(tmp_path):
    (write_run(tmp_path, [1]) / "result.json").write_text('{"status": "fini')
    with pytest.warns(UserWarning, match=r"run000/result\.json is damaged"):
        assert list(fqi.load_results(tmp_path).status) == ["unfinished"]


def test_a_sweep_stands_for_itself_and_a_folder_of_sweeps_for_all(tmp_path):
    write_run(tmp_path / "inner", [1])
    (tmp_path / "inner/loop").symlink_to(tmp_path)
    assert list(fqi.load_results(tmp_path).run) == ["inner/run000"]
    write_run(tmp_path, [1])
    with pytest.warns(UserWarning, match="leaving out the other sweeps in .*inner"):
        assert list(fqi.load_results(tmp_path).run) == ["run000"]


def test_the_public_names_exist_and_are_documented():
    manual = (ROOT / "docs/analysis.md").read_text(encoding="utf-8")
    for name in analysis.__all__:
        assert getattr(analysis, name).__name__ == name
        assert f"`{name}(" in manual
    assert not hasattr(analysis, "group_runs")


def test_help_imports_nothing_heavy():
    program = """
import contextlib, sys
from fqi.cli import main
for command in ("plot", "report"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(sorted({"pandas", "matplotlib", "scipy", "torch"} & set(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--statistic" in printed
    assert printed.endswith("[]\n")


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ('0,"a,\nb",1\n1,c,2\n', "finished"),
        ("0,a,1\n", "damaged"),
        ("0,a\n1,c,2\n", "damaged"),
        ("1,c,2\n0,a,1\n", "damaged"),
        ("0,a,1\n1,c,2\nmean,,1.5\n", "damaged"),
    ],
)
def test_a_log_of_version_1_is_checked_by_its_rows(tmp_path, rows, status):
    run = write_run(tmp_path, iterations=2)
    (run / "result.json").write_text('{"format_version": 1, "status": "finished"}')
    (run / "progress.csv").write_text(f"step,note,x\n{rows}")
    assert read_result(run)["status"] == status

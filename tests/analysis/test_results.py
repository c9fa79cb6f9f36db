import json
import runpy

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.lines import Line2D

import fqi
from fqi.analysis.figures import _draw_panel, write_returns
from fqi.analysis.grouping import group_runs
from fqi.analysis.loading import read_runs
from fqi.analysis.summary import format_summary

from examples import ROOT, SAMPLES


def write_run(folder, scores=(), status="finished", **params):
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps({"env": "e", "wscheme": "w"} | params))
    header = "step,returns_normalized,returns_normalized_50_step_mean\n"
    rows = "".join(f"{step},{score},{score}\n" for step, score in enumerate(scores))
    (folder / "progress.csv").write_text(header + rows + "9,0.")  # cut off in mid-row
    if status:
        (folder / "result.json").write_text(json.dumps({"status": status}))


def test_format_1_opens():
    frame = fqi.load_results(SAMPLES / "run_v1")
    assert frame[["env", "status", "step"]].to_numpy().tolist() == [
        ["cliffwalk", "finished", 0],
        ["cliffwalk", "finished", 1],
    ]
    assert list(frame.returns_optimal) == pytest.approx([10, 10])


def test_without_a_normalised_return_the_figure_shows_the_error(tmp_path):
    write_run(tmp_path / "a", [], seed=0)
    (tmp_path / "a/progress.csv").write_text("returns_normalized,q_error_max\nnan,1\nnan,100\n")
    axes = Figure().add_subplot()
    _draw_panel(axes, "e", group_runs(read_runs(tmp_path)), {"w": Line2D([], [])})
    assert (axes.get_yscale(), list(axes.lines[0].get_ydata())) == ("log", [1, 100])


def test_every_run_is_counted(tmp_path):
    write_run(tmp_path / "a", [0, 1.0], seed=0)
    write_run(tmp_path / "b", [0.5, "nan"], "diverged", seed=1)
    write_run(tmp_path / "c", [], "failed", seed=2)
    write_run(tmp_path / "d", [0.1], None, seed=3)
    sizes = fqi.load_results(tmp_path).groupby("status").size()
    assert sizes.to_dict() == {"finished": 2, "diverged": 2, "failed": 1, "unfinished": 1}
    header, _, row = format_summary(group_runs(read_runs(tmp_path))).splitlines()
    assert header.split()[-3:] == ["diverged", "failed", "unfinished"]
    assert " ".join(row.split()) == "e w 4 0.75 (0.50 to 1.00) nan 1 1 1"


def test_groups_show_only_what_tells_them_apart(tmp_path):
    write_run(tmp_path / "a", arch="16x16", lr=1, horizon=5)
    write_run(tmp_path / "b", arch="4x4", lr=1, horizon=5)
    write_run(tmp_path / "c", arch="4x4", lr=1, horizon=9, env="x/f.npz", env_digest="aaaaaaaa")
    write_run(tmp_path / "d", arch="4x4", lr=1, horizon=9, env="x/f.npz", env_digest="bbbbbbbb")
    assert [tuple(group.labels.values()) for group in group_runs(read_runs(tmp_path))] == [
        ("e", "w", "4x4"),
        ("e", "w", "16x16"),
        ("f.npz@aaaaaa", "w", "4x4"),
        ("f.npz@bbbbbb", "w", "4x4"),
    ]


def test_a_damaged_or_newer_run_is_pointed_out(tmp_path):
    for name in "abc":
        write_run(tmp_path / name, [1])
    (tmp_path / "a/params.json").write_text("{")
    (tmp_path / "b/result.json").write_text('{"format_version": 99}')
    with pytest.warns(UserWarning, match="damaged|upgrade fqi") as caught:
        assert list(fqi.load_results(tmp_path).run) == ["c"]
    assert len(caught) == 2
    with pytest.raises(ValueError, match="holds no runs"):
        fqi.load_results(tmp_path / "missing")


def test_a_crowded_figure_grows_to_fit(tmp_path):
    heights = []
    for batch in range(2):
        for i in range(1 + 30 * batch):
            write_run(tmp_path / f"{batch}-{i}", [0, i], wscheme=f"_$long scheme name^$ {i}")
        write_returns(group_runs(read_runs(tmp_path)), tmp_path / "returns.png")
        heights.append(len(imread(tmp_path / "returns.png")))
    assert heights[1] > 1.5 * heights[0]


def test_the_example_plot(tmp_path):
    plot = runpy.run_path(ROOT / "plots/plot_column.py")["main"]
    plot(SAMPLES / "run_v1", "q_error_rms", tmp_path / "errors.png")
    assert imread(tmp_path / "errors.png").std() > 0

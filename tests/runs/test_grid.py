import json
import os
import shutil
from pathlib import Path

import pytest

import fqi
from fqi.run_folder import read_params
from fqi.runs.fitted import plan_jobs

from examples import forest, one_state

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def names(**values):
    return [job.folder.name for job in plan_jobs({"env": ["cliffwalk"]} | values, Path("out"))]


def test_spellings_of_one_run_share_a_folder():
    spelled = names(wscheme=["pi*", "pi_star()"], arch=["64X64", "64x64"], ent_wt=[0, 0.0, -0.0])
    assert spelled == names(wscheme=["pi*"], ent_wt=[0.0], lr=[5e-3], iterations=[300.0])


def test_a_file_counts_by_its_content_not_its_place():
    forest().save("a.npz")
    Path("my.py").write_text("def f(ctx): return ctx.q ** 2")
    before = names(env=["a.npz"], wscheme=["my.py:f"])
    Path("moved").mkdir()
    for name in ("a.npz", "my.py"):
        shutil.copy(name, "moved")
    assert names(env=["./moved/a.npz"], wscheme=["moved/my.py:f"]) == before
    one_state([0, 1]).save("a.npz")
    Path("my.py").write_text("def f(ctx): return ctx.q ** 4")
    assert len(names(env=["a.npz", "moved/a.npz"], wscheme=["my.py:f", "moved/my.py:f"])) == 4


def test_a_folder_that_names_no_kind_is_reused():
    values = {"env": ["cliffwalk"], "iterations": [1], "arch": ["2"]}
    (job,) = plan_jobs(values, Path())
    job.perform(print, rerun=False)
    stored = json.loads((job.folder / "params.json").read_text())
    assert stored.pop("kind") == "fitted"
    (job.folder / "params.json").write_text(json.dumps(stored))
    folder = job.folder.rename("older-0123456789")
    assert read_params(folder) == job.params
    assert plan_jobs(values, Path())[0].folder == folder
    assert "kind" not in json.loads(fqi.load_results(folder).settings[0])


def test_an_agents_own_setting_named_kind_survives_in_an_earlier_folder():
    earlier = {"env": "cliffwalk", "agent": "my.py:A", "log_period_steps": None, "kind": "soft"}
    Path("params.json").write_text(json.dumps(earlier))
    assert read_params(Path()) == earlier | {"kind": "deep", "kind_setting": "soft"}


def test_an_absurd_product_is_refused_at_once():
    with pytest.raises(ValueError, match="1,000,000,000 runs"):
        names(seed=range(1000), iterations=range(1000), n_steps=range(1000))


@pytest.mark.parametrize("renames", range(1, 9))
def test_a_rerun_that_is_interrupted_while_it_replaces_a_run_is_recovered(renames, monkeypatch):
    (job,) = plan_jobs({"env": ["cliffwalk"], "iterations": [2], "arch": ["2"]}, Path())
    job.perform(print, rerun=False)
    files, rename = {path.name for path in job.folder.iterdir()}, os.rename
    calls = iter(range(renames, -99, -1))

    def interrupted(source, target):
        if next(calls) == 1:
            raise KeyboardInterrupt
        rename(source, target)

    def arm(row):  # from the last row on: q.npz, params, the result, the folder, and its four files
        if row["step"] == 1:
            monkeypatch.setattr(os, "rename", interrupted)
            monkeypatch.setattr(os, "replace", interrupted)

    with pytest.raises(KeyboardInterrupt):
        job.perform(arm, rerun=True)
    assert job.perform(pytest.fail, rerun=False).status == "elsewhere"
    assert {path.name for path in job.folder.iterdir()} - {".rerun"} == files
    assert list(fqi.load_results(job.folder).step) == [0, 1]

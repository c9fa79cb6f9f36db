import dataclasses
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import fqi
from fqi.cli import main
from fqi.studies import PRESETS, STUDIES, plan_study

from examples import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def toy(monkeypatch):
    envs = {"envs": ["cliffwalk"], "adversary_envs": ["cliffwalk"]}
    sizes = {"iterations": 2, "project_steps": 10, "networks": ["2", "4"], "samples": [4, 32]}
    monkeypatch.setitem(
        PRESETS, "quick", dataclasses.replace(PRESETS["quick"], seeds=2, **envs, **sizes)
    )


def test_all_studies_in_miniature(toy, capsys):
    assert main(["reproduce"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\d)\. .*: (?:HOLDS|FAILS|INCONCLUSIVE)$", printed, re.M) == list(
        "123456789"
    )
    assert "robust_adversarial_averaged - robust_adversarial at ent_wt 0.1" in printed
    assert {path.stem for path in Path("runs/paper/quick").glob("*.png")} == set(STUDIES)
    claims = pd.concat(map(pd.read_csv, Path("runs/paper/quick").glob("*.csv"))).set_index("check")
    assert list(claims.on_cliffwalk) == list(claims.value)
    assert (claims.low <= claims.high).all()
    runs = fqi.load_results("runs/paper").query("data == 'replay' and max_project_steps == 10")
    returns = runs.groupby("stop").returns_normalized.mean()
    expected = returns["validation"] - returns["none"]
    assert claims.value["return, validation - none"] == pytest.approx(expected)


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_has_a_script(study, toy, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--dry-run"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / f"experiments/{study}.py"), run_name="__main__")
    count = len(plan_study(study, PRESETS["quick"], Path()))
    assert f"Would make {count} runs" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_the_full_preset_has_the_papers_sizes_and_the_quick_one_is_part_of_the_medium():
    full, medium, quick = (PRESETS[name] for name in ("full", "medium", "quick"))
    assert (len(full.envs), len(full.networks), full.seeds, full.iterations) == (9, 4, 5, 300)
    small, larger = ({j.folder for j in plan_study("samples", x, Path())} for x in (quick, medium))
    assert small < larger


@pytest.mark.parametrize("words", [["sample"], ["--preset", "quik"]])
def test_unknown_names_suggest_the_nearest(words, capsys):
    assert main(["reproduce", *words]) == 2
    assert "did you mean" in capsys.readouterr().err

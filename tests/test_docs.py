"""The manual's examples run, and its tables are complete."""

import dataclasses
import re

import pytest

import fqi
from fqi import deep
from fqi.cli.listing import SECTIONS
from fqi.deep.catalog import AGENTS

from examples import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if "```python" in text(page)])
def test_python_examples_run(page, in_tmp_path):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text(page), re.DOTALL):
        exec(block, names)
    assert names["result"].status == "finished"


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w/.]+)[#)]", text(page))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_every_name_is_documented():
    settings = fqi.Settings(
        env="cliffwalk",
        arch="tabular",
        iterations=1,
        log_proj_qstar=True,
        data="replay",
        stop="validation",
        diagnostic=list(SECTIONS["More columns"].builtins),
    )
    columns = {
        column
        for name in ("discor", "afm")
        for column in fqi.run(dataclasses.replace(settings, wscheme=name)).progress
    }
    stats = "(diff|abs|truth_error)_(mean|max|min)$"
    expected = {
        "columns": [re.sub(stats, r"\1_{…}", column) for column in columns],
        "sweeps": ["--" + field.name.replace("_", "-") for field in dataclasses.fields(settings)],
    }
    for page, names in expected.items():
        assert [name for name in names if f"`{name}" not in text(page)] == []
    manual = "".join(map(text, PAGES))
    parts = [name for registry in SECTIONS.values() for name in registry.builtins]
    assert [name for name in parts if f"`{name}" not in manual] == []
    assert [name for name in fqi.__all__ if f"fqi.{name}" not in manual] == []


Q_AGENT = {"warmup_steps": 0}
TWIN_Q = Q_AGENT | {"env": "gym:Pendulum-v1", "horizon": 10, "steps": 20, "batch_size": 4}
EVERY_COLUMN = {
    **dict.fromkeys(("dqn", "c51", "qrdqn", "rainbow"), Q_AGENT),
    **dict.fromkeys(("a3c", "a3c-grad", "elastic"), {"processes": 1}),  # noqa: RUF024
    **dict.fromkeys(("sac", "sop"), TWIN_Q | {"ere": True}),
    "a2c": {"n_steps": 5, "update": "dry", "predict_frames": True},
    "empowerment": {},
    "gcsl": Q_AGENT | {"env": "grid16onehot", "horizon": 4, "batch_size": 4},
    "td-lambda": {"buffer_size": 500},
}


@pytest.mark.parametrize("agent", AGENTS.builtins)
def test_every_setting_and_column_of_an_agent_is_documented(agent):
    tiny = {"env": "cliffwalk", "arch": "4", "steps": 256, "log_period_steps": 256}
    result = deep.run(agent, **tiny | EVERY_COLUMN[agent], eval_episodes=1)
    ctx, manual = result.agent._ctx, text("deep") + text("agents") + text("more-agents")
    flags = ["--" + field.name.replace("_", "-") for field in dataclasses.fields(ctx.settings)]
    members = [name for name in dir(ctx) if not name.startswith("_")]
    names = [*flags, *result.progress, *members, *(f"fqi.deep.{name}" for name in deep.__all__)]
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`( ]", manual)] == []
    assert [name for name in fqi.losses.__all__ if f"`{name}`" not in text("python")] == []


def test_every_member_of_the_context_is_documented():
    members = []
    fqi.run(
        fqi.Settings(env="cliffwalk", iterations=1, diagnostic=lambda ctx: members.extend(dir(ctx)))
    )
    public = [name for name in members if not name.startswith("_")]
    assert [name for name in public if not re.search(f"`{name}[`(]", text("plugins"))] == []

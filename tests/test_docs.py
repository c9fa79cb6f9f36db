"""The manual's examples run, and its tables are complete."""

import dataclasses
import re

import pytest

import fqi
from fqi.envs import ENVIRONMENTS
from fqi.fitted.catalog import SCHEMES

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
    settings = fqi.Settings(env="cliffwalk", arch="tabular", iterations=1, log_proj_qstar=True)
    stats = "(diff|abs|truth_error)_(mean|max|min)$"
    expected = {
        "columns": [re.sub(stats, r"\1_{…}", column) for column in fqi.run(settings).progress],
        "sweeps": ["--" + field.name.replace("_", "-") for field in dataclasses.fields(settings)],
        "conventions": [*SCHEMES.builtins, *ENVIRONMENTS.builtins],
    }
    for page, names in expected.items():
        assert [name for name in names if f"`{name}" not in text(page)] == []
    assert [name for name in fqi.__all__ if f"fqi.{name}" not in text("python")] == []

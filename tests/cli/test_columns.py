"""--columns, and Parquet in the place of CSV."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fqi
from fqi.cli import main

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TABLE = pd.DataFrame({"s": "a", "a": ["go", "wait"], "after": "a", "p": 1, "r": [1, 0]})


def test_solve_reads_and_writes_parquet(capsys):
    TABLE.to_parquet("mdp.parquet")
    assert main(["solve", "mdp.parquet"]) == 2
    assert "--columns next_state=TITLE" in capsys.readouterr().err
    for _ in range(2):  # the second replaces its own output
        flags = ["--columns", "next_state=after", "--out", "values.parquet", "--json"]
        assert main(["solve", "mdp.parquet", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["start_value"] == pytest.approx(20)
    (row,) = pd.read_parquet("values.parquet").to_dict("records")
    assert (row["state"], row["action"], row["q_wait"]) == ("a", "go", pytest.approx(19))


def test_a_sweeps_file_names_the_columns_of_its_data():
    Path("study").mkdir()
    TABLE.rename(columns={"after": "next"}).to_parquet("study/mdp.parquet")
    TABLE.to_parquet("study/log.parquet")
    Path("study/sweep.toml").write_text(
        'env = "mdp.parquet"\ndata = "log.parquet"\ncolumns = ["next_state=after", "done=none"]\n'
        'arch = "tabular"\niterations = 1\nseed = 0\nworkers = 1\n'
    )
    assert main(["sweep", "--config", "study/sweep.toml", "--out", "runs"]) == 0
    assert set(fqi.load_results("runs")["status"]) == {"finished"}


@pytest.mark.parametrize(
    ("column", "message"), [("next_state", "write NAME=TITLE"), ("state=s", "no table is given")]
)
def test_a_misplaced_flag_is_refused(column, message, capsys):
    assert main(["solve", "cliffwalk", "--columns", column]) == 2
    assert message in capsys.readouterr().err

"""Run fitted Q-iteration for every combination of the settings."""

import dataclasses
from collections.abc import Sequence

from fqi.cli.executing import execute
from fqi.cli.flags import Parser, add_columns, naming_columns
from fqi.cli.options import add_options, take_options
from fqi.cli.summing import check_sweep_outputs, summarise, summary_files
from fqi.envs.datasets import dataset_file
from fqi.fitted import Settings
from fqi.sweep import plan_jobs

DEFAULT_GRID: dict[str, Sequence[object]] = {
    "env": ["grid16randomobs", "grid16onehot", "cliffwalk"],
    "seed": [0, 1, 2],
}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("sweep", __doc__)
    add_options(parser)
    add_columns(parser, "the --data file, or else of the --env table")
    parser.add_settings(dataclasses.fields(Settings), DEFAULT_GRID)
    values = vars(parser.parse(arguments))
    options = take_options(values)
    if columns := values.pop("columns"):
        setting = "data" if any(map(dataset_file, values.get("data", ()))) else "env"
        values[setting] = naming_columns(values.get(setting, ()), columns)
    if "diagnostic" in values:  # they change no result, so every run gets them all
        values["diagnostic"] = [list(dict.fromkeys(values["diagnostic"]))]
    data_sets = [data for data in values.get("data", ()) if dataset_file(data)]
    if data_sets and "env" not in values:
        raise ValueError(
            f"--data {data_sets[0]} needs --env, the MDP that it was logged on, since errors and "
            "returns are measured there; it may be a table of transitions or my.py:make"
        )
    with parser.blaming_config():
        jobs = plan_jobs(DEFAULT_GRID | values, options.out)
    check_sweep_outputs(summary_files(options.out), jobs, options)
    code = execute(jobs, options)
    if options.makes_all:
        summarise(options.out, overwrite=options.overwrite)
    return code

"""Train a deep agent, for every combination of the settings; or examine a checkpoint."""

import importlib
from collections.abc import Sequence

from fqi import analysis
from fqi.analysis.saving import may_be_our_figure
from fqi.checks import require_extra
from fqi.cli.deep import distill, gradients, mask, play, probe, states
from fqi.cli.flags import Parser, add_columns, naming_columns
from fqi.cli.outputs import Output
from fqi.cli.sweeps import add_options, check_sweep_outputs, summarise, summary_files, take_options
from fqi.deep.catalog import AGENTS
from fqi.runs.job import Job
from fqi.runs.sweep import count_pending, execute

_TOOLS = {
    "play": play,
    "probe": probe,
    "gradients": gradients,
    "states": states,
    "distill": distill,
    "mask": mask,
}
# The module of fqi.analysis.deep whose draw(folder) makes the figure of an agent's own arrays.
_FIGURES = {"elastic": "elastic", "td-lambda": "interference"}
_FIGURE_FILE = "figure.png"


def main(arguments: Sequence[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("usage: fqi deep AGENT [--help]\n       fqi deep TOOL [--help]\n\nAgents")
        for agent, entry in AGENTS.builtins.items():
            print(f"  {agent:12}{entry.summary}")
        print(f"  {'my.py:Agent':12}your own\n\nTools")
        for tool, module in _TOOLS.items():
            print(f"  {tool:12}{str(module.__doc__).splitlines()[0]}")
        return 0
    if name.startswith("-"):
        raise ValueError(f"name the agent first, as in: fqi deep dqn {name} ...")
    return int(_TOOLS[name].main(rest)) if name in _TOOLS else _train(name, rest)


def _train(agent: str, arguments: Sequence[str]) -> int:
    parser = _parser(agent)
    from fqi.runs.deep import check_memory_for, plan_deep_jobs

    values = vars(parser.parse(arguments))
    options, tensorboard = take_options(values), values.pop("tensorboard")
    if columns := values.pop("columns"):
        values["env"] = naming_columns(values.get("env", ()), columns)
    if tensorboard:
        require_extra("tensorboard", "tensorboard")
    with parser.blaming_config():
        jobs = plan_deep_jobs(agent, values, options.out, tensorboard=tensorboard)
    drawn = [job for job in jobs if job.params["agent"] in _FIGURES]
    figures = [Output(job.folder / _FIGURE_FILE, may_be_our_figure) for job in drawn]
    check_sweep_outputs([*summary_files(options.out), *figures], jobs, options)
    if not options.scheduler:
        check_memory_for(jobs, min(count_pending(jobs, options), options.workers))
    code = execute(jobs, options)
    if options.makes_all:
        check_sweep_outputs(figures, jobs, options)  # hours may have passed
        _draw_figures(drawn)
        summarise(options.out, overwrite=options.overwrite)
    return code


def _draw_figures(jobs: Sequence[Job]) -> None:
    for job in jobs:
        module = importlib.import_module(f"fqi.analysis.deep.{_FIGURES[job.params['agent']]}")
        if figure := module.draw(job.folder):
            analysis.write_figure(figure, path := job.folder / _FIGURE_FILE)
            print(f"Wrote {path}")


def _parser(name: str) -> Parser:
    agent = AGENTS.resolve(name)
    from fqi.deep.plan import default_values, settings_class
    from fqi.deep.settings import flags_of

    about = "Where two defaults stand, the first is for images, and the second for anything else."
    parser = Parser(f"deep {name}".replace("%", "%%"), about)
    add_options(parser)
    add_columns(parser, "the --env table")
    parser.add_argument("--tensorboard", action="store_true", help="also log for TensorBoard")
    images, small = (default_values(agent, small=each) for each in (False, True))
    shown = {key: [x] if x == small[key] else [x, "or", small[key]] for key, x in images.items()}
    parser.add_settings(flags_of(settings_class(agent)), shown)
    return parser

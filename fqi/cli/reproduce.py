"""Run the studies of Fu et al. (2019), and test their claims."""

from collections.abc import Sequence
from pathlib import Path

from fqi.analysis.saving import may_be_our_figure
from fqi.checks import unknown_name
from fqi.cli.executing import execute
from fqi.cli.flags import Parser
from fqi.cli.options import add_options, take_options
from fqi.cli.outputs import Output, begins_with
from fqi.cli.summing import check_sweep_outputs
from fqi.studies import PRESETS, STUDIES, plan_study


def main(arguments: Sequence[str]) -> int:
    parser = Parser("reproduce", __doc__)
    parser.usage = "%(prog)s [STUDY ...] [flags]"
    parser.add_argument("study", nargs="*", help=f"{', '.join(STUDIES)} [all]")
    parser.add_argument("--preset", default="quick", help=f"{', '.join(PRESETS)} [quick]")
    add_options(parser, out="runs/paper")
    values = vars(parser.parse(arguments))
    options, names = take_options(values), values["study"] or list(STUDIES)
    if values["preset"] not in PRESETS:
        raise unknown_name("preset", values["preset"], PRESETS)
    for name in set(names) - STUDIES.keys():
        raise unknown_name("study", name, STUDIES)
    preset = PRESETS[values["preset"]]
    studies = {name: plan_study(name, preset, options.out) for name in names}
    jobs = list({job.folder: job for study in studies.values() for job in study}.values())
    outputs = _outputs(options.out / values["preset"], list(studies))
    check_sweep_outputs(outputs, jobs, options)
    code = execute(jobs, options)
    if options.makes_all:
        from fqi.studies.conclusions import conclude

        check_sweep_outputs(outputs, jobs, options)  # hours may have passed
        runs = {name: [job.folder.name for job in study] for name, study in studies.items()}
        print(f"\n{conclude(runs, preset, options.out, values['preset'])}")
    return code


def _outputs(folder: Path, studies: Sequence[str]) -> list[Output]:
    """Each study's checks and figure."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, where a folder is to go; choose another --out")
    is_ours = {".csv": begins_with("claim,study,statement,"), ".png": may_be_our_figure}
    return [Output(folder / (study + end), is_ours[end]) for study in studies for end in is_ours]

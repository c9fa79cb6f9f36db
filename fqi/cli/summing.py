"""What a command prints and writes once its runs are made."""

from pathlib import Path


def summarise(out: Path) -> None:
    """Sum up every run in the folder, so that a later sweep appears beside the first."""
    from fqi.analysis.finding import UNKNOWN, find_runs
    from fqi.analysis.loading import read_results
    from fqi.analysis.panels import draw_panels
    from fqi.analysis.saving import write_figure
    from fqi.analysis.summary import FINAL_COLUMNS, format_summary, write_summary

    runs = find_runs(out, nested=False)
    all_ours = all(run.result["status"] != UNKNOWN for run in runs)
    results = read_results(runs, ("step", *FINAL_COLUMNS) if all_ours else None)
    write_summary(runs, results, out / "summary.csv")
    print(f"\n{format_summary(results)}")
    write_figure(draw_panels(results), out / "returns.png")
    print(f"Wrote {out / 'summary.csv'} and {out / 'returns.png'}")

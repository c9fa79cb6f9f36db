"""What a command prints and writes once its runs are made."""

from pathlib import Path


def summarise(out: Path) -> None:
    """Sum up every run in the folder, so that a later sweep appears beside the first."""
    from fqi.analysis.figures import write_returns
    from fqi.analysis.grouping import group_runs
    from fqi.analysis.loading import read_runs
    from fqi.analysis.summary import format_summary, write_summary

    groups = group_runs(read_runs(out))
    write_summary(groups, out / "summary.csv")
    print(f"\n{format_summary(groups)}\n")
    print("Returns are means of the last 50 iterations: 0 is a random policy, and 1 the expert.")
    write_returns(groups, out / "returns.png")
    print(f"Wrote {out / 'summary.csv'} and {out / 'returns.png'}")

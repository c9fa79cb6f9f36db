"""A plot to copy and edit: any log column of a sweep, with a line per run.

python plots/plot_column.py runs q_error_rms errors.png
"""

import sys

from matplotlib.figure import Figure

import fqi


def main(folder: str, column: str, image: str) -> None:
    results = fqi.load_results(folder)
    if column not in results:
        sys.exit(f"no column {column!r}; choose from {', '.join(results.columns)}")
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="iteration", ylabel=column)
    for i, (labels, rows) in enumerate(results.groupby(["env", "wscheme"])):
        lines = axes.plot(rows.pivot(index="step", columns="run", values=column), f"C{i}", lw=0.8)
        lines[0].set_label(", ".join(labels))
    axes.legend(fontsize="small")
    figure.savefig(image)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(f"usage: python {sys.argv[0]} FOLDER COLUMN IMAGE")
    main(*sys.argv[1:])

"""Write a folder's figures and tables as one HTML page."""

from collections.abc import Sequence

from fqi.cli.outputs import Output, begins_with, check_nothing_is_lost, check_writable
from fqi.cli.reading import chosen_runs, writer_parser
from fqi.files import replacing

_is_report = begins_with(r"(?s)<!DOCTYPE html>\n.{0,2000}</style>\n<title>fqi: ")


def main(arguments: Sequence[str]) -> int:
    flags = writer_parser("report", __doc__, "the page [DIR/report.html]").parse(arguments)
    runs, out = chosen_runs(flags), flags.out or flags.folder / "report.html"
    output = Output(out, _is_report, "out" if flags.out else None)
    check_writable(output, (".html", ".htm"))
    check_nothing_is_lost([output], (), overwrite=flags.overwrite)

    from fqi.analysis.report import render_report

    name = " ".join([flags.folder.resolve().name, *flags.where])
    page = render_report(name, runs)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
    print(f"Wrote {out}")
    return 0

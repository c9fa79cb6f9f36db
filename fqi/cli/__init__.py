"""The `fqi` command. Exit codes: 0 done, 1 a run failed, 2 bad input, 130 interrupted."""

import os
import sys
import warnings
from collections.abc import Sequence

import fqi
from fqi.checks import unknown_name
from fqi.cli import deep, listing, results, solve, sweeps
from fqi.cli.deep_tools import TOOLS

# Each command's function, and its line in `fqi --help`.
_COMMANDS = {
    "sweep": (sweeps.sweep, sweeps.sweep.__doc__),
    "deep": (deep.main, deep.__doc__),
    "solve": (solve.main, solve.__doc__),
    "status": (results.status, results.status.__doc__),
    "plot": (results.plot, results.plot.__doc__),
    "report": (results.report, results.report.__doc__),
    "reproduce": (sweeps.reproduce, sweeps.reproduce.__doc__),
    "list": (listing.main, listing.__doc__),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            _print_each_warning_once()
            return _dispatch(name, rest)
    except ValueError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `fqi list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = name in ("sweep", "deep", "reproduce") and not TOOLS.keys() & rest[:1]
        resumes = resumes and "--rerun" not in rest
        hint = "; the same command goes on from what is done" if resumes else ""
        print(f"interrupted{hint}", file=sys.stderr)
        return 130


def _dispatch(name: str, rest: list[str]) -> int:
    if name in ("-h", "--help"):
        print("usage: fqi COMMAND [--help]\n")
        for command, (_, summary) in _COMMANDS.items():
            print(f"  {command:11}{summary}")
    elif name == "--version":
        print("fqi", fqi.__version__)
    elif name in _COMMANDS:
        run, _ = _COMMANDS[name]
        return run(rest)
    else:
        raise unknown_name("command", name, _COMMANDS)
    return 0


def _print_each_warning_once() -> None:
    seen = set()

    def show(message: Warning | str, *_: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = show  # type: ignore[assignment]

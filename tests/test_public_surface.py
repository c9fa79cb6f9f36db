"""What users may rely on is what public_surface.txt lists. Running this file rewrites that one.

The surface is a set of subjects, each with facts: a function's parameters, a class's members, a
command's flags. It is read from the outside, starting at the public modules and at `fqi --help`.
"""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import gymnasium
import pytest
from test_docs import EVERY_COLUMN

import fqi
from fqi.cli import main
from fqi.registry import Registry

from examples import SAMPLES, watch

PINNED = Path(__file__).with_name("public_surface.txt")
REWRITE = "python tests/test_public_surface.py"
HEADING = f"# The public surface of fqi. After an addition, run: {REWRITE}"

# Users get these from fqi, so their constructors are private.
RECEIVED = ("Adversary", "Context", "Result", "Schedule", "Solution", "Step")
OPERATORS = ("__add__", "__call__", "__getitem__", "__iter__", "__len__")
# A field of Settings for each kind of part, with a built-in that has no parameters of its own.
SLOTS = {"wscheme": "uniform", "data": "exact", "operator": "bellman", "stop": "none"}
CHOICES = {
    "plot --kind": "plot {} --kind @",
    "plot --statistic": "plot {} --statistic @",
    "plot --kind grid --y": "plot {} --kind grid --y @",
    "reproduce STUDY": "reproduce @",
    "reproduce --preset": "reproduce --preset @",
}


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "fqi"


def shown(value):
    if dataclasses.is_dataclass(value) and value == type(value)():
        return f"{type(value).__name__}()"  # so that a new field changes nothing
    return getattr(value, "__name__", None) or repr(value)


def names(things):
    return dict.fromkeys(things, "")


def choices_in(message):
    """Those that an error about an unknown name offers."""
    listed = re.search("choose from (.*)", str(message))
    return names(listed[1].split(", ")) if listed else {}


def parameters(function):
    facts = {}
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(given, 1):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            facts["*" if p.kind is p.VAR_POSITIONAL else "**"] = ""
            continue
        facts[p.name] = "required" if p.default is p.empty else f"default {shown(p.default)}"
        if p.kind is not p.KEYWORD_ONLY:
            facts[p.name] += f", {'only ' * (p.kind is p.POSITIONAL_ONLY)}as argument {place}"
    return facts


def members(cls):
    """Attributes and methods, without those that come from another library."""
    found = {field: f"item {i}" for i, field in enumerate(getattr(cls, "_fields", ()))}
    for base in filter(is_ours, cls.__mro__):
        tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
        stored = [
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if ast.unparse(node.value) == "self"
        ]
        for name in (*vars(base), *inspect.get_annotations(base), *stored):
            if name in OPERATORS or not name.startswith("_"):
                found.setdefault(name, "")
    return dict(sorted(found.items()))


def describe(path, thing, exported):
    """The subjects of a public name. A record that has no name goes under what returns it."""
    if inspect.ismodule(thing):
        yield path, names(thing.__all__)
        for name in thing.__all__:
            yield from describe(f"{path}.{name}", getattr(thing, name), exported)
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield path, names(base.__name__ for base in thing.__bases__)
    elif inspect.isclass(thing):
        if thing in exported and thing.__name__ not in RECEIVED:
            yield f"{path}()", parameters(thing)
        yield path, (found := members(thing))
        for name in found:
            method = getattr(thing, name, None)
            if inspect.isfunction(method) or inspect.ismethod(method):
                yield from describe(f"{path}.{name}", method, exported | {thing})
    else:
        yield f"{path}()", parameters(thing)
        returned = thing.__annotations__.get("return")
        returned = thing.__globals__.get(returned) if isinstance(returned, str) else returned
        if inspect.isclass(returned) and is_ours(returned) and returned not in exported:
            yield from describe(f"{path}() -> record", returned, exported)


def library():
    public = [getattr(fqi, name) for name in fqi.__all__]
    modules = [fqi, *filter(inspect.ismodule, public)]
    exported = {getattr(module, name) for module in modules for name in module.__all__}
    yield from describe("fqi", fqi, exported)
    yield from describe("fqi.cli.main", main, exported)
    yield "version", names(["fqi.__version__"] * (call("--version") == f"fqi {fqi.__version__}\n"))
    (seen,) = watch("batch", env="cliffwalk", arch="2", iterations=1)
    yield from describe("fqi.Context.batch", type(seen.batch), exported)
    yield "Gymnasium ids", names(sorted(x for x in gymnasium.registry if x.startswith("fqi/")))


def call(command):
    """What a command prints, on both streams."""
    with (
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
        contextlib.suppress(SystemExit),
    ):
        main(command.split())
    return printed.getvalue()


def flag(action):
    count = {0: "a switch", None: "one value", "?": "one value"}.get(action.nargs, "values")
    if action.required and action.nargs != "*":  # which Python 3.11 calls required
        return f"{count}, required"
    if action.default is argparse.SUPPRESS:  # a setting, whose help ends with its default
        stated = re.search(r"\[([^][]*)\]$", action.help)
        return count + (f", default {stated[1]}" if stated else "")
    return count + (f", default {action.default}" if action.default not in (None, []) else "")


def commands(command=""):
    """The flags of a command, or of each command that its help lists."""
    parsers = []
    with mock.patch("argparse.ArgumentParser.print_help", lambda it, *_: parsers.append(it)):
        listed = re.findall(r"^  ([\w-]+) ", call(f"{command} --help"), re.MULTILINE)
    for name in listed:
        yield from commands(f"{command} {name}")
    for parser in parsers:
        actions = [action for action in parser._actions if action.dest != "help"]
        places = (f"argument {place}" for place in range(1, len(actions) + 1))
        labels = [" ".join(action.option_strings) or next(places) for action in actions]
        yield f"fqi{command}", dict(zip(labels, map(flag, actions), strict=True))
        for field in parser._fields.values():
            try:
                (field.metadata.get("check") or (lambda *_: None))(field.name, "@")
            except ValueError as error:
                if choices := choices_in(error):
                    yield f"fqi{command} --{field.name.replace('_', '-')}", choices


def choices():
    for subject, command in CHOICES.items():
        out = " --out a.png" * command.startswith("plot")
        yield f"fqi {subject}", choices_in(call(command.format("run") + out))
    for setting, part in SLOTS.items():
        with pytest.raises(ValueError, match="choose from") as refusal:
            fqi.run(fqi.Settings(env="cliffwalk", **{setting: f"{part}(zzz=0)"}))
        yield f"options of any {setting}", choices_in(refusal.value)


def exit_codes():
    facts = {"done": main(["list"]), "bad input": main(["@"])}
    events = {"failure": OSError, "closed pipe": BrokenPipeError, "Ctrl-C": KeyboardInterrupt}
    for name, event in events.items():
        with (
            Path(os.devnull).open("w") as sink,
            contextlib.redirect_stdout(sink),
            mock.patch.object(sink, "write", side_effect=event),
        ):
            facts[name] = main(["list"])
    yield "exit codes", {name: str(code) for name, code in facts.items()}


def parts_and_variables():
    package, variables, registries = Path(fqi.__file__).parent, set(), {}
    for path in sorted(package.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        variables.update(re.findall(r"[\"'](FQI_\w+)[\"']", source))
        if re.search(r"= Registry\(", source):
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            found = vars(importlib.import_module(name)).values()
            registries |= {(x.group, x.kind, *x.builtins): x for x in found if type(x) is Registry}
    yield "environment variables", names(sorted(variables))
    yield "entry-point groups", names(sorted(group for group, *_ in registries))
    for _, registry in sorted(registries.items()):
        for name, entry in registry.builtins.items():
            part = registry.resolve(name)
            signature = inspect.signature(part.load()).parameters.values()
            defaults = {p.name: p.default for p in signature if p.default is not p.empty}
            facts = {key: f"default {shown(x)}" for key, x in (defaults | part.arguments).items()}
            for spelling in filter(None, (name, entry.alias)):
                yield f"{registry.group}: {spelling}", facts


def columns():
    plain = fqi.Settings(env="cliffwalk", arch="tabular", iterations=1, max_project_steps=1)
    always = fqi.run(plain).progress
    yield "columns of a run", names(always)
    further = [{"data": "sampled"}, {"data": "replay"}, {"stop": "validation"}]
    further += [{"wscheme": "discor"}, {"wscheme": "afm"}, {"log_proj_qstar": True}]
    for given in [*further, {"diagnostic": "effective_rank"}, {"diagnostic": "policy_churn"}]:
        ((setting, value),) = given.items()
        logged = fqi.run(dataclasses.replace(plain, **given)).progress
        yield f"columns with {setting} {value}", names(x for x in logged if x not in always)
    tiny = {"env": "cliffwalk", "arch": "4", "steps": 256, "log_period_steps": 256}
    for agent, settings in EVERY_COLUMN.items():
        if "processes" not in settings:  # each would take seconds to import torch
            logged = fqi.deep.run(agent, **tiny | settings, eval_episodes=1).progress
            yield f"columns of {agent}", names(sorted(logged))


def tables():
    results = fqi.load_results("run")
    yield "columns of aggregate", names(fqi.analysis.aggregate(results, "returns"))
    pair = results.assign(lr=[1, 2], run=["a", "b"])
    gains = fqi.analysis.paired_differences(pair, "returns", by="lr", baseline=1)
    yield "columns of paired_differences", names(gains.drop(columns="lr"))
    yield "keys of fqi solve --json", names(json.loads(call("solve cliffwalk --json --out a.csv")))
    yield "columns of fqi solve --out", names(Path("a.csv").read_text().split()[0].split(","))


def live_surface():
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
    ):
        Path("run").symlink_to(SAMPLES / "run_v1")
        readers = library, commands, choices, exit_codes, parts_and_variables, columns, tables
        return {subject: facts for read in readers for subject, facts in read()}


def as_text(surface):
    lines = [HEADING]
    for subject, facts in surface.items():
        lines += [subject, *(f"    {name}: {x}".removesuffix(": ") for name, x in facts.items())]
    return "\n".join([*lines, ""])


def from_text(text):
    surface = {}
    for line in text.splitlines()[1:]:
        if not line.startswith(" "):
            facts = surface[line] = {}
        else:
            name, _, about = line.strip().partition(": ")
            facts[name] = about
    return surface


def differences(then, now):
    """What would break a user's code, and what is only new."""
    breaks = [f"removed {subject}" for subject in then if subject not in now]
    additions = [f"added {subject}" for subject in now if subject not in then]
    for subject in (subject for subject in then if subject in now):
        old, new = then[subject], now[subject]
        for name in old | new:
            if name not in new:
                breaks.append(f"removed {name} from {subject}")
            elif name not in old and "required" in new[name]:
                breaks.append(f"{subject} now requires {name}")
            elif name not in old:
                additions.append(f"added {name} to {subject}")
            elif old[name] != new[name]:
                breaks.append(f"changed {name} of {subject}: was {old[name]}; is {new[name]}")
    return breaks, additions


def test_the_surface_is_as_pinned():
    breaks, additions = differences(from_text(PINNED.read_text("utf-8")), live_surface())
    lines = []
    if breaks:
        lines += ["These BREAK what users rely on. Keep the old form working:", *breaks, ""]
    if additions:
        lines += [f"These are new. If they are meant for ever, run `{REWRITE}`:", *additions]
    if lines:
        pytest.fail("\n".join(lines), pytrace=False)


def test_a_break_is_told_from_an_addition():
    def then(mdp, tol=1, *, steps=1, old=0): ...
    def now(mdp, new=0, tol=1, *, steps=2, needed): ...

    pinned = from_text(as_text({"f()": parameters(then), "g()": {}}))
    assert differences(pinned, {"f()": parameters(now), "h()": {}}) == (
        [
            "removed g()",
            "changed tol of f(): was default 1, as argument 2; is default 1, as argument 3",
            "changed steps of f(): was default 1; is default 2",
            "removed old from f()",
            "f() now requires needed",
        ],
        ["added h()", "added new to f()"],
    )


if __name__ == "__main__":
    PINNED.write_text(as_text(live_surface()), "utf-8")

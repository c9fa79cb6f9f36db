"""Settings as the fields of a frozen dataclass, each with its help text and its check.

The field is also the one place that says when a setting counts. Sweeps and analyses both ask here.

- Most settings are read by every run.
- One with `only_with` is read by some runs, and is idle in the others. It then keeps its default,
  so that a sweep over its values makes such a run only once.
- A `log_setting` adds to what a run records. Runs that differ only there have the same results.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from typing import Any, TypeVar

from fqi.checks import Interval, unknown_name

Check = Callable[[str, Any], Any]
Condition = tuple[str, Callable[[Any], object]]  # which runs read it: in words, and as a function
Record = TypeVar("Record", bound=Any)

SEEDS = Interval(0, 2**63)
STEPS = Interval(0, 10**9)
BATCH_SIZES = Interval(1, 10**6)

# For an inherited setting that means nothing to an agent, which then has no flag for it.
NEVER: Condition = "other agents", lambda settings: False


def setting(
    default: Any, help: str, check: Check | None = None, *, only_with: Condition | None = None
) -> Any:
    """Declare a field of a settings record. It becomes a flag of the command line too.

    Args:
        default: The value of the setting where none is given.
        help: Its line in `--help`.
        check: A function `check(name, value)` that returns the value to keep, or raises a
            ValueError.
        only_with: For a setting that some runs do not read, a pair that says which do: in words,
            and as a function of all the settings. In other runs, the setting keeps its default.

    Returns:
        A dataclass field.

    Example:
        ```python
        @dataclass(frozen=True, kw_only=True)
        class Settings(fqi.deep.Settings):
            bonus: bool = setting(False, "reward new states")
            bonus_wt: float = setting(0.1, "its weight", only_with=("--bonus", lambda s: s.bonus))
        ```
    """
    metadata = {"help": help, "check": check, "only_with": only_with}
    return field(default=default, metadata=metadata)


def log_setting(default: Any, help: str, check: Check | None = None) -> Any:
    """Declare a setting that adds to a run's logs, and changes none of its results."""
    return field(default=default, metadata={"help": help, "check": check, "only_logs": True})


def one_of(*choices: str) -> Check:
    """A check that the value is among these names."""

    def check(name: str, value: object) -> object:
        if value not in choices:
            raise unknown_name(name, str(value), choices)
        return value

    return check


def check_fields(settings: Any) -> None:
    """Put each value through its check. None needs none where it is the default."""
    for each in fields(settings):
        value = getattr(settings, each.name)
        check = each.metadata.get("check")
        if check and not (value is None and each.default is None):
            object.__setattr__(settings, each.name, check(each.name, value))


def idle_settings(record: type, settings: object) -> dict[str, str]:
    """The fields of `record` that a run does not read, each with what it is for.

    `settings` has the run's values as its attributes. It need not be an instance of `record`.
    """
    idle = {}
    for each in fields(record):
        if condition := each.metadata.get("only_with"):
            readers, is_read = condition
            if not is_read(settings):
                idle[each.name] = readers
    return idle


def reset_idle(settings: Record, defaults: Mapping[str, Any]) -> Record:
    """The settings, with each idle one at its default. That may leave others idle in turn."""
    reset: set[str] = set()
    while more := idle_settings(type(settings), settings).keys() - reset:
        settings = dataclasses.replace(settings, **{name: defaults[name] for name in more})
        reset |= more
    return settings


def log_settings(record: type) -> list[str]:
    """The names of the fields that were declared with `log_setting`."""
    return [each.name for each in fields(record) if each.metadata.get("only_logs")]


def flags_of(record: type) -> list[Field[Any]]:
    """The fields that some run of this record may read."""
    return [each for each in fields(record) if each.metadata.get("only_with") is not NEVER]

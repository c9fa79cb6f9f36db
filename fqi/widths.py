"""An MLP's hidden widths as users write them, and the limits on its size."""

import re
from collections.abc import Sequence
from itertools import pairwise

MAX_PARAMETERS = 10**8
MAX_HIDDEN_UNITS = 10**5


def parse_widths(name: str) -> tuple[int, ...] | None:
    """The widths in a name such as "64x64"; None for any other kind of name."""
    if not re.fullmatch(r"\d{1,12}(\s*[xX×]\s*\d{1,12})*", name):
        return None
    hidden = tuple(map(int, re.findall(r"\d+", name)))
    if min(hidden) < 1 or sum(hidden) > MAX_HIDDEN_UNITS:
        raise ValueError(
            f"arch {name!r}: widths must be at least 1, and {MAX_HIDDEN_UNITS:,} in all"
        )
    return hidden


def check_size(name: str, widths: Sequence[int]) -> None:
    """Refuse layers of these sizes, the inputs first, if they have too many weights."""
    if (count := sum(n * m for n, m in pairwise(widths))) > MAX_PARAMETERS:
        raise ValueError(
            f"arch {name!r} has {count:,} weights, and the limit is {MAX_PARAMETERS:,}"
        )

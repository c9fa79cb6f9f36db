"""Refusing a replay that cannot fit, at the start and not hours into the run."""

import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_REST_OF_A_RUN = 5 * 10**8  # Python, torch and the networks


def check_memory(replay_bytes: int, runs_at_once: int = 1) -> None:
    """Raise a ValueError unless so many runs, with a replay of this size each, fit the machine."""
    limit = usable_memory()
    if replay_bytes + _REST_OF_A_RUN > limit:
        problem, fix = "", "lower --buffer-size"
    elif replay_bytes and (replay_bytes + _REST_OF_A_RUN) * runs_at_once > limit:
        problem, fix = f" in each of {runs_at_once} runs", "lower --buffer-size or --workers"
    else:
        return
    raise ValueError(
        f"the replay needs {replay_bytes / 1e9:,.1f} GB{problem}, and this machine has "
        f"{limit / 1e9:,.1f} GB for everything; {fix}"
    )


def usable_memory() -> int:
    """The machine's bytes, or the container's if those are fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)

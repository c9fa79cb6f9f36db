"""Where torch computes, on how many threads, and with which random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def checked_device(name: str) -> torch.device:
    """The device, if this machine has it."""
    try:
        device = torch.device(name)
        # A GPU that is there stays untouched: a sweep's parent must not take it from the workers.
        if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
            torch.ones(1, device=device).item()
    except Exception as error:  # torch raises several kinds, AssertionError among them
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"device {name!r} cannot be used here: {reason}") from None
    return device


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Small networks gain nothing from more than one, and the order of sums varies with it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what torch draws in the block (weights, noise, dropout), then restore its generators."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield

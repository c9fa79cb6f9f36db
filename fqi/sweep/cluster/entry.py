"""The one function that is sent to Dask's workers."""

from collections.abc import Callable
from typing import Any

from fqi.sweep.results import source_digest


def make_entry() -> Callable[..., str | None]:
    """A function that hosts an order, if given one, or else says what is wrong with its machine.

    A nested function is pickled with its code. The scheduler therefore needs no fqi, and a worker
    without it can say so.
    """
    ours = source_digest()

    def enter(*order: Any) -> str | None:
        import socket

        place = f"the Dask worker on {socket.gethostname()}"
        try:
            from fqi.sweep.cluster.hosting import host
            from fqi.sweep.results import source_digest
        except ImportError as error:
            return f"{place} lacks this fqi ({error}); install it there, and restart the worker"
        # The worker has the code that it once imported, and a run gets what is on disk now.
        if {source_digest(), source_digest.__wrapped__()} != {ours}:
            return f"{place} has other code of fqi; install this one there, and restart the worker"
        if order:
            host(*order)
        return None

    return enter

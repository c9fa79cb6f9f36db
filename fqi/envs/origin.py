"""Saying which source an error or a warning is about."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Put the name of `source` before each message, and report a failure to read as bad input.

    Warnings wait until the source has been read, so that a broken one gets a single message.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except OSError as error:
            raise ValueError(f"{source}: {error.strerror or error}") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    for warning in caught:
        warnings.warn(f"{source}: {warning.message}", warning.category, stacklevel=4)

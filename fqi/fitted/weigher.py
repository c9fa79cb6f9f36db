"""Between a scheme and the loop: when to call it, and what to make of its answer."""

import dataclasses
import inspect

import numpy as np

from fqi.checks import COUNT, real_array
from fqi.fitted.context import Context, read_only
from fqi.mdp import Table
from fqi.registry import Part


class Weigher:
    """A scheme, built for one run. `every` is its period in steps; None is once per iteration."""

    def __init__(self, part: Part) -> None:
        # Any scheme takes `every` in its name, whether or not it has such a parameter.
        arguments = dict(part.arguments)
        every = arguments.get("every")
        if "every" in arguments and "every" not in inspect.signature(part.load()).parameters:
            del arguments["every"]
        self._part = part
        self._scheme = dataclasses.replace(part, arguments=arguments).build()
        if "every" not in part.arguments:
            every = getattr(self._scheme, "every", None)
        self.every = (
            None if every is None else COUNT.integer(f"wscheme {part.name!r}: every", every)
        )

    def weights(self, ctx: Context) -> Table:
        """The scheme's weights: checked, 0 at forbidden pairs, and summing to 1."""
        try:
            return _normalised(self._scheme(ctx), ctx)
        except Exception as error:
            raise self._part.failure(error) from error

    def after_projection(self, ctx: Context) -> None:
        """Let a scheme with state see the fitted Q."""
        try:
            if hasattr(self._scheme, "after_projection"):
                self._scheme.after_projection(ctx)
        except Exception as error:
            raise self._part.failure(error) from error


def _normalised(answer: Table | None, ctx: Context) -> Table:
    allowed = ctx.mdp.allowed
    if answer is None:
        raise ValueError(f"it returned nothing, instead of weights of shape {allowed.shape}")
    weights: Table = np.where(allowed, real_array("its weights", answer, allowed.shape), 0)
    largest = weights.max()
    if not (weights.min() >= 0 and largest < np.inf):
        bad = int(np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[0])
        raise ValueError(
            f"weights must be finite and not negative, but {ctx.mdp._place(bad)} has "
            f"{weights.flat[bad]}"
        )
    weights = weights / largest if largest > 0 else allowed.astype(np.float64)
    if ctx.settings.weight_states_only:
        weights = allowed * weights.sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True)
    return read_only(weights / weights.sum())

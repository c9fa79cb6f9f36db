"""A part, built for one run: its options, its own randomness, and the blame for its errors."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fqi.checks import COUNT, Interval, switch
from fqi.registry import Part

if TYPE_CHECKING:
    from fqi.fitted.context import Context

_ESTIMATORS = Interval(1, 100)


class Slot:
    """`defaults` are the options that the loop reads of this kind of part.

    Any part takes them in its name, as in `pi(every=5)`, or has them as attributes.
    """

    def __init__(self, part: Part, rng: np.random.Generator, defaults: Mapping[str, Any]) -> None:
        only_for_the_loop = defaults.keys() - _parameters(part.load())
        its_own = {key: x for key, x in part.arguments.items() if key not in only_for_the_loop}
        self._part, self._rng = dataclasses.replace(part, arguments=its_own), rng
        self.renew()
        self._parameters = _parameters(getattr(self.instance, "forward", self.instance))
        with self.blamed():
            self.options = {
                name: _checked(
                    name, part.arguments.get(name, getattr(self.instance, name, default))
                )
                for name, default in defaults.items()
            }

    def renew(self) -> None:
        """Build the part afresh."""
        self.instance = self._part.build()
        if not callable(self.instance):
            raise self._part.failure(ValueError("the class has no __call__ method"))

    def takes(self, parameter: str) -> bool:
        """Whether a call of the part has a parameter of this name."""
        return parameter in self._parameters

    def __call__(self, ctx: "Context", *arguments: object) -> Any:
        return self.hook("__call__", ctx, *arguments)

    def hook(self, name: str, ctx: "Context", *arguments: object) -> Any:
        """Call a method of the part. One that it lacks gives None."""
        if name != "__call__" and not hasattr(self.instance, name):
            return None
        outer, ctx.rng = ctx.rng, self._rng
        try:
            with self.blamed():
                return getattr(self.instance, name)(ctx, *arguments)
        finally:
            ctx.rng = outer

    def steps_until_due(self, step: int) -> float:
        """The steps from `step` to the next multiple of `every`; inf if it has no such period."""
        every: int | None = self.options["every"]
        return every - step % every if every else np.inf

    def is_due(self, step: int) -> bool:
        return self.steps_until_due(step - 1) == 1

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the part's name on any error."""
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._part.failure(error) from error


def _parameters(function: Callable[..., Any]) -> Collection[str]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a compiled function may have no signature
        return ()


def _checked(option: str, value: object) -> Any:
    if option == "every":
        return value if value is None else COUNT.integer(option, value)
    return _ESTIMATORS.integer(option, value) if option == "estimators" else switch(option, value)

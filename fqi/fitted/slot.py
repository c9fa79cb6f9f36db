"""A part, built for one run: its options, its own randomness, and the blame for its errors."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fqi.checks import COUNT, Interval, switch
from fqi.registry import Part, optional_parameters

if TYPE_CHECKING:
    from fqi.fitted.context import Context

_ESTIMATORS = Interval(1, 100)


class Slot:
    """`defaults` are the options that the loop reads of this kind of part.

    Any part takes them in its name, as in `pi(every=5)`. It may also have them as attributes, or
    as parameters with a default.
    """

    def __init__(self, part: Part, rng: np.random.Generator, defaults: Mapping[str, Any]) -> None:
        part = _without_partial(part, defaults)
        self._loaded = part.load()
        declared = optional_parameters(self._loaded)
        part.check_arguments(also=defaults)
        for_the_loop = defaults.keys() - declared.keys()
        its_own = {key: x for key, x in part.arguments.items() if key not in for_the_loop}
        self._part, self._rng = dataclasses.replace(part, arguments=its_own), rng
        self.instance = self._copy()  # or an object would carry its state into the next run
        with self.blamed():
            if not callable(self.instance):
                raise ValueError("the class has no __call__ method")
            self.options = {}
            for name, default in defaults.items():
                own = getattr(self.instance, name, declared.get(name, default))
                self.options[name] = _checked(name, part.arguments.get(name, own))

    @property
    def kind(self) -> str:
        """The name of its setting."""
        return self._part.kind

    def renew(self) -> None:
        """Start again from the part as it was given."""
        self.instance = self._copy()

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

    def _copy(self) -> Any:
        """A class is built, a function stays itself, and any other object is copied."""
        try:
            source = copy.deepcopy(self._loaded)
        except Exception as error:
            problem = f"each run needs a copy of it ({error}); pass its class or a function"
            raise self._part.failure(ValueError(problem)) from error
        return dataclasses.replace(self._part, source=source).build()


def _without_partial(part: Part, options: Collection[str]) -> Part:
    """functools.partial would hide a function's attributes, and that a class is a class."""
    loaded = part.load()
    if not isinstance(loaded, functools.partial) or loaded.args:
        return part
    stated = {name: x for name, x in vars(loaded).items() if name in options}
    arguments = {**loaded.keywords, **stated, **part.arguments}
    return dataclasses.replace(part, source=loaded.func, arguments=arguments)


def _checked(option: str, value: object) -> Any:
    if option == "every":
        return value if value is None else COUNT.integer(option, value)
    return _ESTIMATORS.integer(option, value) if option == "estimators" else switch(option, value)

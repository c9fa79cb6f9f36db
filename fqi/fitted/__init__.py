"""Fitted Q-iteration: one loop, and the parts that plug into it."""

from fqi.fitted.context import Context
from fqi.fitted.running import run
from fqi.fitted.settings import Settings

__all__ = ["Context", "Settings", "run"]

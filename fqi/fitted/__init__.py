"""Fitted Q-iteration: one loop, in loop.py, and a file for each kind of part that plugs into it."""

from fqi.fitted.loop import run
from fqi.fitted.result import Result
from fqi.fitted.sampling import Trajectories
from fqi.fitted.settings import Settings
from fqi.fitted.state import Context

__all__ = ["Context", "Result", "Settings", "Trajectories", "run"]

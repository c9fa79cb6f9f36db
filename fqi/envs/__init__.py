"""Where MDPs come from: the suite, files, and users' functions."""

from fqi.envs.loading import Source, load_mdp
from fqi.envs.suite import ENVIRONMENTS

__all__ = ["ENVIRONMENTS", "Source", "load_mdp"]

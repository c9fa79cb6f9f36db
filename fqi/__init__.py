from fqi.dp import *
from fqi.envs import load_mdp
from fqi.mdp import MDP

"""The built-in agents, one algorithm to a file: its settings, its networks and its update.

They use the interface of `fqi.deep.agent`, as a plugin does. actor_critic.py and optimizing.py
hold what several of them share.
"""

"""The built-in environments by name. The first nine follow Fu, Kumar, Soh and Levine (2019)."""

from fqi.registry import Entry, Registry

_GRID = "fqi.envs.grids:random_grid"
_SMALL, _LARGE = {"size": 16, "horizon": 50}, {"size": 64, "horizon": 100}

ENVIRONMENTS = Registry(
    "env",
    "fqi.envs",
    {
        "grid16randomobs": Entry(
            _GRID, "16x16 maze, dense reward, 16 random features", {**_SMALL, "features": "random"}
        ),
        "grid16onehot": Entry(_GRID, "16x16 maze, dense reward, one-hot x and y", _SMALL),
        "grid16sparse": Entry(
            _GRID, "16x16 maze, reward on the goal, one-hot x and y", {**_SMALL, "sparse": True}
        ),
        "grid64randomobs": Entry(
            _GRID, "64x64 maze, dense reward, 64 random features", {**_LARGE, "features": "random"}
        ),
        "grid64onehot": Entry(_GRID, "64x64 maze, dense reward, one-hot x and y", _LARGE),
        "cliffwalk": Entry(
            "fqi.envs.graphs:cliffwalk", "chain of 25 states in which one wrong step starts over"
        ),
        "sparsegraph": Entry(
            "fqi.envs.graphs:sparse_graph", "random graph of 500 states with one goal, horizon 10"
        ),
        "pendulum": Entry(
            "fqi.envs.control:pendulum", "pendulum on a 32x32 grid of angle and velocity"
        ),
        "mountaincar": Entry(
            "fqi.envs.control:mountain_car", "mountain car on a 56x32 grid of position and velocity"
        ),
        "garnet": Entry(
            "fqi.envs.garnet:garnet", "random: garnet(states=100, actions=5, branching=5, seed=0)"
        ),
        "baird": Entry(
            "fqi.envs.counterexamples:baird", "7 states on which linear gradient steps diverge"
        ),
        "tsitsiklis_van_roy": Entry(
            "fqi.envs.counterexamples:tsitsiklis_van_roy",
            "2 states on which least squares diverges",
        ),
    },
)

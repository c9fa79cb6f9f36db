"""A grid's values as colours, and its policy as arrows."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fqi.dp import Solution
from fqi.envs.rendering import WALL, find_dead_ends, find_directions, find_walls, grid_shape
from fqi.mdp import MDP

# The light part of the scale only, so that black marks and dark walls stand out on all of it.
LIGHT = ListedColormap(colormaps["YlGnBu_r"](np.linspace(0.35, 1, 256)))

_CELL_INCHES, _SIDE_INCHES = 0.7, (4.0, 11.0)
_MAX_SIDE_WITH_NUMBERS, _MAX_SIDE_WITH_ARROWS = 16, 128
_NOISE = 1e-7  # what the default tolerance may make of a value of 0, where the largest is 1
_FAINTEST_SHARE = 0.1  # of the likeliest action's, that is still drawn


def draw_solution(mdp: MDP, solution: Solution, title: str) -> Figure:
    """An arrow's length is its action's probability over that of the state's likeliest."""
    shape, walls = grid_shape(mdp), find_walls(mdp)
    cell = float(np.clip(_CELL_INCHES * max(shape), *_SIDE_INCHES)) / max(shape)
    figure = Figure(figsize=(shape[1] * cell + 1.6, max(shape[0] * cell, 1.2) + 0.9))
    figure.set_layout_engine("compressed")
    axes = figure.add_subplot()
    image = draw_cells(axes, mdp, solution.v, LIGHT)
    figure.colorbar(image, label="value", aspect=max(5, 5 * shape[0] * cell))
    numbered = max(shape) <= _MAX_SIDE_WITH_NUMBERS
    if numbered:
        sizes = np.abs(solution.v)
        shown = np.where(sizes <= _NOISE * min(1, sizes.max()), 0, solution.v)
        for s in np.flatnonzero(~walls).tolist():
            y, x = divmod(s, shape[1])
            text = f"{shown[s]:.3g}"
            axes.text(x, y + 0.46, text, ha="center", va="bottom", fontsize=min(11, 12 * cell))
    draw_policy(axes, mdp, solution.policy, cell, raised=numbered)
    axes.set_title(title, fontsize="medium", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def draw_cells(axes: Axes, mdp: MDP, values: NDArray[np.float64], colours: Colormap) -> AxesImage:
    """Colour each state's cell by its value. Walls are dark."""
    cells = np.where(find_walls(mdp), np.nan, values).reshape(grid_shape(mdp))
    with_walls = colours.with_extremes(bad="#" + bytes(WALL).hex())
    return axes.imshow(cells, cmap=with_walls, interpolation="nearest")


def draw_policy(
    axes: Axes, mdp: MDP, policy: NDArray[np.float64], cell: float, *, raised: bool
) -> None:
    """Arrows in cells of `cell` inches. An action that leads in no direction is a dot.

    `raised` leaves room for a number below.
    """
    if max(grid_shape(mdp)) > _MAX_SIDE_WITH_ARROWS:
        return
    policy = policy * ~find_dead_ends(mdp)[:, None]
    state, action = np.nonzero(policy > _FAINTEST_SHARE * policy.max(axis=1, keepdims=True))
    share = policy[state, action] / policy.max(axis=1)[state]
    row, x = np.divmod(state, grid_shape(mdp)[1])
    y, reach = (row - 0.1, 0.33) if raised else (row, 0.48)
    dy, dx = reach * share * find_directions(mdp)[action].T
    still = (dy == 0) & (dx == 0)
    axes.scatter(x[still], y[still], s=(11 * cell) ** 2 * share[still], c="black", linewidths=0)
    if not still.all():
        axes.quiver(
            *(part[~still] for part in (x, y, dx, dy)),
            angles="xy",
            scale_units="xy",
            scale=1,
            units="xy",
            width=0.035 if raised else 0.07,
            headwidth=4,
            headlength=4,
            headaxislength=3.6,
        )

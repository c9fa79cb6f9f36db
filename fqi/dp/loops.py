"""Where an episode can go on for ever, which is what makes γ = 1 hard.

An end component (de Alfaro, 1997) is a set of pairs that a policy can circle among for ever,
visiting each. With one that pays nothing, Bellman's equation has many solutions. With one that
pays, it has none.
"""

from typing import Any

import numpy as np

from fqi import _core
from fqi.dp.choices import Choices, Indices, Mask

_LONGEST_EDGE = 1e6  # so that adding a short edge to a sum of long ones still changes it


class EndlessError(Exception):
    """A loop through `state` has no finite total. What it `does` is one of these."""

    PAYS = "pays for ever"
    COSTS = "costs for ever, and has no way out"
    SWINGS = "gains and loses for ever, so that its total has no limit"
    PAYS_ENTROPY = "earns the entropy bonus for ever"

    def __init__(self, state: int, does: str) -> None:
        self.state, self.does = int(state), does


def end_components(choices: Choices, among: Mask) -> tuple[Indices, Mask]:
    """The maximal end components among some pairs: a group for each state, and the pairs inside.

    A state outside all of them is a group by itself.
    """
    moving = np.diff(choices.moves.indptr) > 0
    among = among & (choices.leak == 0)
    inside = among & moving
    if not inside.any():
        return np.arange(choices.num_states), among
    entering = choices.moves.tocsc()
    columns = entering.indptr.astype(np.int64), entering.indices.astype(np.int64)
    while True:
        count = choices.total(inside.astype(np.int64))
        stack = np.empty_like(count)
        _core.choices.prune(*columns, choices.owner, inside.view(np.uint8), count, stack)
        group = strong_components(choices.mixed(inside.astype(np.float64)))
        crossing = group[choices.moves.indices] != group[choices.owner[choices.entry_pair]]
        leaving = choices.entry_pair[crossing]
        if not inside[leaving].any():
            return group, inside | (among & ~moving)
        inside[leaving] = False


def strong_components(graph: Any) -> Indices:
    """A label for each state. SciPy's edges between components lead to lower labels."""
    from scipy.sparse import csgraph

    labels: Indices = csgraph.connected_components(graph, connection="strong")[1].astype(np.int64)
    return labels


def closed_classes(choices: Choices) -> tuple[Indices, Mask]:
    """Each state's strong component, and the states of those that no pair leaves."""
    group, edges = strong_components(choices.graph), choices.graph.tocoo()
    is_open = np.zeros(group.max() + 1, dtype=bool)
    is_open[group[choices.owner[choices.leak > 0]]] = True
    is_open[group[edges.row[group[edges.row] != group[edges.col]]]] = True
    return group, ~is_open[group]


def refuse_endless(choices: Choices) -> None:
    """Raise if the rewards' signs alone show that some state's best total is not finite."""
    _, harmless = end_components(choices, choices.reward >= 0)
    paying = np.flatnonzero(harmless & (choices.reward > 0))
    if paying.size:
        raise EndlessError(choices.owner[paying[0]], EndlessError.PAYS)
    # The loops that were found pay nothing, so they are places to rest.
    group, closed = closed_classes(choices)
    refuse_closed_class(choices, group, closed & ~np.isin(group, group[choices.owner[harmless]]))


def refuse_closed_class(choices: Choices, group: Indices, suspects: Mask) -> None:
    """Raise for the closed class of the first of the `suspects`, (N,), if there is one."""
    if not suspects.any():
        return
    state = int(suspects.argmax())
    rewards = choices.reward[group[choices.owner] == group[state]]
    if rewards.min() >= 0:
        raise EndlessError(state, EndlessError.PAYS)
    raise EndlessError(state, EndlessError.COSTS if rewards.max() <= 0 else EndlessError.SWINGS)


def head_for(choices: Choices, exits: Any) -> Indices:
    """A pair for each state, on a quick way to an exit, or -1 where there is no way.

    `exits`, (K,), is the chance that each pair takes one. An edge is as long as the number of tries
    that it takes. Each chosen pair can lead nearer, so an exit is reached with probability 1
    wherever every state has a way.
    """
    from scipy import sparse
    from scipy.sparse import csgraph

    size, exits = choices.num_states, exits.astype(np.float64)
    to_exit = sparse.csr_array(choices.total(exits)[:, None])
    backwards = sparse.hstack([choices.graph, to_exit], format="csr").T.tocsr()
    backwards.resize(size + 1, size + 1)
    backwards.data = 1 / np.clip(backwards.data, 1 / _LONGEST_EDGE, 1)
    distance = csgraph.dijkstra(backwards, indices=size)[:size]
    has_way = np.isfinite(distance)
    distance[~has_way] = 2 * distance.max(where=has_way, initial=0)
    here, pair = distance[choices.owner], choices.entry_pair
    step = distance[choices.moves.indices] - here[pair]
    can_approach = exits > 0
    can_approach[pair[step < 0]] = True
    approach = exits * here - np.bincount(pair, choices.moves.data * step, minlength=here.size)
    return np.where(has_way, choices.best(np.where(can_approach, approach, -np.inf)), -1)

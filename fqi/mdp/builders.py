"""Two other ways to state an MDP, each turned into the list of transitions that `MDP` takes.

`list_transitions` reads matrices P and R, dense or sparse. `enumerate_steps` searches the states
that a function `step(state, action)` can reach.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fqi.checks import COUNT, real_array, unknown_name
from fqi.mdp.transitions import END, Numbers, check_size, with_every_action

# The axes that hold s, a and s'.
_LAYOUTS = {"state_first": (0, 1, 2), "action_first": (1, 0, 2), "action_last": (0, 2, 1)}

Step = Callable[[Any, Any], Any]


def list_transitions(P: Any, R: Any, layout: str | None) -> dict[str, Any]:
    """The arguments of the MDP: its transitions, and rewards for each pair or each of them."""
    if layout is not None and layout not in _LAYOUTS:
        raise unknown_name("layout", str(layout), _LAYOUTS)
    P, R = _unboxed(P), _unboxed(R)
    matrix = _pair_rows("P", P, layout)
    if layout and _is_sparse(P) and (_is_sparse(R) or real_array("R", R).ndim != 3):
        _check_sparse_layout(P, layout)  # which can only be meant for P
    is_list_of_sparse = _is_sparse(P) and isinstance(P, list | tuple)
    if _is_sparse(P) and not is_list_of_sparse:
        R = _by_rows(R, matrix.shape)
    check_size("pairs", matrix.shape[0])
    num_pairs, num_states = matrix.shape
    num_actions = num_pairs // num_states
    shape = (num_states, num_actions)
    pair, successor, prob = matrix.row, matrix.col, matrix.data
    if isinstance(R, list | tuple) and (layout == "action_first" or is_list_of_sparse):
        R = _from_vectors(R, shape)
    reward = _pair_rewards(R, shape)
    if reward is None:
        rewards = _pair_rows("R", R, layout)
        if rewards.shape != matrix.shape:
            raise ValueError("R has a reward per transition, but not for P's states and actions")
        reward = rewards.tocsr()[pair, successor] if pair.size else np.zeros(0)
        # A row of zeros gets an entry too, since only -inf may forbid its action.
        empty = np.flatnonzero(np.bincount(pair[prob != 0], minlength=num_pairs) == 0)
        forbidden = np.isin(empty, rewards.row[rewards.data == -np.inf])
        pair, successor = np.append(pair, empty), np.append(successor, np.zeros_like(empty))
        prob = np.append(prob, np.zeros(empty.size))
        reward = np.append(reward, np.where(forbidden, -np.inf, 0))
    state, action = np.divmod(pair, num_actions)
    return {
        "state": state,
        "action": action,
        "next_state": successor,
        "prob": prob,
        "reward": reward,
    }


def _unboxed(matrices: Any) -> Any:
    """An array of objects, which is how MDP toolboxes keep a matrix per action, as a list."""
    is_boxed = isinstance(matrices, np.ndarray) and matrices.dtype == object
    return matrices.tolist() if is_boxed else matrices


def _check_sparse_layout(P: Any, layout: str) -> None:
    """Sparse forms have one order each, so refuse a layout that suggests another was meant."""
    if isinstance(P, list | tuple):
        if layout != "action_first" and len(P) == np.shape(P[0])[0] > 1:
            raise ValueError(f"a list of sparse matrices has one per action, not layout {layout!r}")
    elif layout != "state_first" and P.shape[0] > P.shape[1]:
        raise ValueError(
            f"row s * A + a of a sparse P is the pair (s, a), which is not layout {layout!r}; "
            "pass a list with a sparse matrix per action instead"
        )


def _by_rows(R: Any, shape: tuple[int, int]) -> Any:
    """Dense rewards that follow the rows of a sparse P, in a form that needs no layout."""
    from scipy import sparse

    if _is_sparse(R):
        return R
    num_pairs, num_states = shape
    R = real_array("R", R)
    if R.shape == (num_pairs,):
        return R.reshape(num_states, -1)
    return sparse.coo_array(R) if R.shape == shape else R


def _is_sparse(matrices: Any) -> bool:
    from scipy import sparse

    if isinstance(matrices, list | tuple):
        return any(sparse.issparse(matrix) for matrix in matrices)
    return bool(sparse.issparse(matrices))


def _pair_rows(name: str, matrices: Any, layout: str | None) -> Any:
    """Any accepted form as a COO matrix of shape (S * A, S)."""
    from scipy import sparse

    if sparse.issparse(matrices):
        shape = matrices.shape
        if len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
            raise ValueError(f"a sparse {name} must have shape (S * A, S), not {shape}")
        return _checked_coo(name, matrices)
    if _is_sparse(matrices):
        return _interleaved(name, matrices)
    dense = real_array(name, matrices)
    if dense.ndim != 3 or not dense.size:
        raise ValueError(f"a dense {name} must have three axes, not shape {dense.shape}")
    if layout is None:
        raise ValueError(
            f"a dense {name} needs a layout: 'state_first' for {name}[s, a, s'], "
            f"'action_first' for {name}[a, s, s'] or 'action_last' for {name}[s, s', a]"
        )
    ordered = dense.transpose(_LAYOUTS[layout])
    if ordered.shape[0] != ordered.shape[2]:
        raise ValueError(f"{name} has shape {dense.shape}, which does not fit layout {layout!r}")
    return sparse.coo_array(ordered.reshape(-1, ordered.shape[2]))


def _interleaved(name: str, matrices: Sequence[Any]) -> Any:
    """From an (S, S) matrix for each action, of which some may be dense."""
    from scipy import sparse

    size = next(filter(sparse.issparse, matrices)).shape[0]
    blocks = []
    for a, given in enumerate(matrices):
        matrix = given if sparse.issparse(given) else real_array(f"{name}[{a}]", given)
        if matrix.shape != (size, size) or not size:
            expected = f"{size} x {size}" if size else "square and not empty"
            raise ValueError(f"{name}[{a}] must be {expected}, not {matrix.shape}")
        if sparse.issparse(matrix):
            blocks.append(_checked_coo(f"{name}[{a}]", matrix))
        else:
            blocks.append(sparse.coo_array(matrix))
    stacked = sparse.vstack(blocks, format="coo")
    action, state = np.divmod(stacked.row.astype(np.int64), size)
    rows = state * len(blocks) + action
    return sparse.coo_array((stacked.data, (rows, stacked.col)), shape=stacked.shape)


def _from_vectors(R: Sequence[Any], shape: tuple[int, int]) -> Any:
    """Beside a matrix for each action, a list may hold a vector for each action, or each state."""
    if _is_sparse(R):
        return R
    num_states, num_actions = shape
    rewards = real_array("R", R)
    if rewards.shape != (num_actions, num_states):
        return rewards
    if num_states == num_actions and not np.array_equal(rewards, rewards.T, equal_nan=True):
        raise ValueError(
            f"with {num_states} states and as many actions, the list R could have a row per state "
            "or per action; pass np.array(R) for R[s][a], or np.transpose(R) for R[a][s]"
        )
    return rewards.T


def _pair_rewards(R: Any, shape: tuple[int, int]) -> Numbers | None:
    """The (S, A) rewards, or None if there is one for each transition."""
    if _is_sparse(R):
        return None
    rewards = real_array("R", R)
    if rewards.ndim == 3:
        return None
    num_states, num_actions = shape
    if rewards.shape == (num_states,):
        return np.repeat(rewards[:, None], num_actions, axis=1)
    if rewards.shape != shape:
        raise ValueError(
            f"R must have shape ({num_states},) or {shape}, or be laid out as P, "
            f"not {rewards.shape}"
        )
    return rewards


def _checked_coo(name: str, matrix: Any) -> Any:
    """The same matrix in COO form, with float64 entries. It may share the original's arrays.

    SciPy lets a matrix hold arrays that do not fit together, and its compiled code then writes past
    their ends. Even its own full check misses some, such as an `indptr` of [0, 5, 0].
    """
    from scipy import sparse

    try:
        coo = sparse.coo_array(_rebuilt(matrix))
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"{name} is a malformed sparse matrix: {error}") from None
    coo.data = real_array(name, coo.data)
    return coo


def _rebuilt(matrix: Any) -> Any:
    """A constructor checks the arrays' lengths. That of the COO form then checks the indices."""
    if matrix.format in ("csr", "csc", "bsr"):
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must not decrease")
    elif matrix.format == "coo":
        matrix = type(matrix)((matrix.data, (matrix.row, matrix.col)), shape=matrix.shape)
    elif matrix.format == "dia":
        matrix = type(matrix)((matrix.data, matrix.offsets), shape=matrix.shape)
        # A diagonal outside the matrix is empty, but SciPy's sums with its offset may overflow.
        inside = (-matrix.shape[0] < matrix.offsets) & (matrix.offsets < matrix.shape[1])
        matrix.data, matrix.offsets = matrix.data[inside], matrix.offsets[inside]
    elif matrix.format == "lil":
        lengths = [len(row) for row in matrix.rows]
        if len(lengths) != matrix.shape[0] or lengths != [len(row) for row in matrix.data]:
            raise ValueError("rows and data must hold equally long lists, one for each row")
    return matrix


def enumerate_steps(
    step: Step, start: Any, actions: Iterable[Any], max_states: int
) -> tuple[list[Any], dict[str, Any]]:
    """The reachable states, and the arguments of their `MDP`.

    Integer states are put in numeric order. Others stay in breadth-first order.
    """
    starts = start if isinstance(start, Mapping) else {_hashable(start, "the start"): 1}
    if not isinstance(actions, Iterable) or isinstance(actions, str):
        raise ValueError(f"actions must list the actions, as range(4) does, not be {actions!r}")
    actions = list(actions)
    if not (starts and actions):
        raise ValueError("there must be at least one start and one action")
    states: list[Any] = list(starts)
    listed = _search(step, states, actions, COUNT.integer("max_states", max_states))
    state, action, next_state, prob, reward = map(np.asarray, listed)

    order = np.arange(len(states))
    if all(isinstance(found, Integral) for found in states):
        order = np.array(sorted(range(len(states)), key=lambda s: int(states[s])))
    rank = np.append(np.argsort(order), END)  # so that rank[END] is END
    initial = np.zeros(len(states))
    initial[rank[: len(starts)]] = real_array("start", list(starts.values()), (len(starts),))
    states = [states[i] for i in order]
    transitions = {
        "state": rank[state],
        "action": action,
        "next_state": rank[next_state],
        "prob": prob,
        "reward": reward,
    }
    return states, with_every_action(transitions, len(actions)) | {
        "initial": initial,
        "state_names": _names(states),
        "action_names": _names(actions),
    }


def _search(
    step: Step, states: list[Any], actions: list[Any], max_states: int
) -> Sequence["array[Any]"]:
    """List state, action, next state, probability and reward, adding new states to `states`."""
    index = {state: s for s, state in enumerate(states)}
    listed: list[array[Any]] = [array(kind) for kind in "iiidd"]  # far smaller than lists
    count = 0
    for s, state in enumerate(states):  # the list grows as this goes
        count_before = count
        for a, action in enumerate(actions):
            result = step(state, action)
            if isinstance(result, Iterator):  # so that an error inside it is not taken for ours
                result = list(result)
            try:
                outcomes = _outcomes(result)
            except ValueError as error:
                raise ValueError(f"step({state!r}, {action!r}): {error}") from None
            count += len(outcomes)
            for prob, reached, reward, done in outcomes:
                moves = prob != 0 and not done
                s_next = index.setdefault(reached, len(states)) if moves else END
                if s_next == len(states):
                    states.append(reached)
                for column, value in zip(listed, (s, a, s_next, prob, reward), strict=True):
                    column.append(value)
        if count == count_before:
            raise ValueError(
                f"state {state!r} has no allowed action; if the episode ends there, "
                "set done in the steps that lead to it"
            )
        check_size("transitions", count)
        if len(states) > max_states:
            raise ValueError(
                f"step reaches more than {max_states:,} states, such as {states[-1]!r}; "
                "bound them, or raise max_states"
            )
    return listed


def _outcomes(result: Any) -> list[tuple[float, Any, float, Any]]:
    """What `step` returned, as (probability, next state, reward, done) for each outcome."""
    is_certain = isinstance(result, tuple) and len(result) == 3 and _is_flag(result[2])
    try:
        listed = [(1, *result)] if is_certain else result
        outcomes = [(float(p), reached, float(r), done) for p, reached, r, done in listed]
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
        outcomes = None
    if outcomes is None or not all(_is_flag(done) for _, _, _, done in outcomes):
        raise ValueError(
            "it must return (next_state, reward, done), or a list of "
            f"(probability, next_state, reward, done), not {result!r:.200}"
        )
    for _, reached, _, done in outcomes:
        if not done:
            _hashable(reached, "the next state")
    return outcomes


def _is_flag(value: Any) -> bool:
    return isinstance(value, int | np.integer | np.bool_) and value in (0, 1)


def _hashable(state: Hashable, role: str) -> Hashable:
    try:
        hash(state)
    except TypeError:
        raise ValueError(f"{role} {state!r:.200} is not hashable; make it a tuple") from None
    return state


def _names(values: list[Any]) -> list[str] | None:
    with np.printoptions(legacy="1.25"):  # (1, 2), not (np.int64(1), np.int64(2))
        names = [str(value) for value in values]
    return None if all(name == str(i) for i, name in enumerate(names)) else names

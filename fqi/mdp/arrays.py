"""From dense or sparse transition matrices to a list of transitions. Sparse input stays sparse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fqi.checks import real_array, unknown_name
from fqi.mdp.sparse import checked_coo
from fqi.mdp.transitions import check_size

# The axes that hold s, a and s'.
_LAYOUTS = {"state_first": (0, 1, 2), "action_first": (1, 0, 2), "action_last": (0, 2, 1)}

_Numbers = NDArray[np.float64]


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
    shape = (num_states, num_pairs // num_states)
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
    state, action = np.divmod(pair, shape[1])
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
    R = real_array("R", R)
    if R.shape == shape[:1]:
        return R.reshape(shape[1], -1)
    return sparse.coo_array(R) if R.shape == shape else R


def _is_sparse(matrices: Any) -> bool:
    from scipy import sparse

    several = isinstance(matrices, list | tuple)
    return any(map(sparse.issparse, matrices)) if several else bool(sparse.issparse(matrices))


def _pair_rows(name: str, matrices: Any, layout: str | None) -> Any:
    """Any accepted form as a COO matrix of shape (S * A, S)."""
    from scipy import sparse

    if sparse.issparse(matrices):
        shape = matrices.shape
        if len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
            raise ValueError(f"a sparse {name} must have shape (S * A, S), not {shape}")
        return checked_coo(name, matrices)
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

    size, blocks = next(filter(sparse.issparse, matrices)).shape[0], []
    for a, given in enumerate(matrices):
        matrix = given if sparse.issparse(given) else real_array(f"{name}[{a}]", given)
        if matrix.shape != (size, size) or not size:
            expected = f"{size} x {size}" if size else "square and not empty"
            raise ValueError(f"{name}[{a}] must be {expected}, not {matrix.shape}")
        is_sparse = sparse.issparse(matrix)
        blocks.append(
            checked_coo(f"{name}[{a}]", matrix) if is_sparse else sparse.coo_array(matrix)
        )
    stacked = sparse.vstack(blocks, format="coo")
    action, state = np.divmod(stacked.row.astype(np.int64), size)
    rows = state * len(blocks) + action
    return sparse.coo_array((stacked.data, (rows, stacked.col)), shape=stacked.shape)


def _from_vectors(R: Sequence[Any], shape: tuple[int, int]) -> Any:
    """Beside a matrix for each action, a list may hold a vector for each action, or each state."""
    if _is_sparse(R):
        return R
    rewards = real_array("R", R)
    if rewards.shape != shape[::-1]:
        return rewards
    if shape[0] == shape[1] and not np.array_equal(rewards, rewards.T, equal_nan=True):
        raise ValueError(
            f"with {shape[0]} states and as many actions, the list R could have a row per state "
            "or per action; pass np.array(R) for R[s][a], or np.transpose(R) for R[a][s]"
        )
    return rewards.T


def _pair_rewards(R: Any, shape: tuple[int, int]) -> _Numbers | None:
    """The (S, A) rewards, or None if there is one for each transition."""
    if _is_sparse(R):
        return None
    rewards = real_array("R", R)
    if rewards.ndim == 3:
        return None
    if rewards.shape == shape[:1]:
        return np.repeat(rewards[:, None], shape[1], axis=1)
    if rewards.shape != shape:
        raise ValueError(
            f"R must have shape ({shape[0]},) or {shape}, or be laid out as P, not {rewards.shape}"
        )
    return rewards

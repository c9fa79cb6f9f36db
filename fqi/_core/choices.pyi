import numpy as np
from numpy.typing import NDArray

_Doubles = NDArray[np.float64]
_Indices = NDArray[np.int64]

def drift(
    row_start: _Indices,
    successor: NDArray[np.int32],
    prob: _Doubles,
    owner: _Indices,
    v: NDArray[np.longdouble],
    mean: NDArray[np.longdouble],
    spread: _Doubles,
) -> None: ...
def improve(
    row_start: _Indices,
    successor: NDArray[np.int32],
    prob: _Doubles,
    first_pair: _Indices,
    reward: _Doubles,
    leaving: _Doubles,
    order: _Indices,
    x: _Doubles,
    chosen: _Indices,
    *,
    discount: float,
) -> int: ...
def prune(
    column_start: _Indices,
    entering: _Indices,
    owner: _Indices,
    kept: NDArray[np.uint8],
    count: _Indices,
    stack: _Indices,
) -> None: ...

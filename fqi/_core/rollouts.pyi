import numpy as np
from numpy.typing import NDArray

def roll_out(
    rows: object,
    initial_cumulative: NDArray[np.float64],
    policy: NDArray[np.float64],
    steps: NDArray[np.int64],
    *,
    horizon: int,
    seed: int,
) -> int: ...

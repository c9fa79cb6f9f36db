import numpy as np
from numpy.typing import NDArray

def assign(
    tree: NDArray[np.float64], leaves: NDArray[np.int64], values: NDArray[np.float64]
) -> None: ...
def find(
    tree: NDArray[np.float64], masses: NDArray[np.float64], leaves: NDArray[np.int64]
) -> None: ...

from typing import Literal

import numpy as np
from numpy.typing import NDArray

_Doubles = NDArray[np.float64]

class Dynamics:
    def __init__(
        self,
        row_start: NDArray[np.int64],
        successor: NDArray[np.int32],
        prob: _Doubles,
        allowed: NDArray[np.uint8],
        *,
        initial: _Doubles,
        horizon: int,
        discount: float,
    ) -> None: ...
    @property
    def layout(self) -> Literal["diagonal", "csr"]: ...
    def iterate(
        self, reward: _Doubles, q: _Doubles, *, ent_wt: float, max_backups: int, stop_below: float
    ) -> tuple[int, float]: ...
    def adversary(
        self,
        reward: _Doubles,
        q: _Doubles,
        weights: _Doubles,
        *,
        ent_wt: float,
        stop_below: float,
        visitation_discount: float,
    ) -> None: ...
    def policy(self, q: _Doubles, policy: _Doubles, *, ent_wt: float) -> None: ...
    def visitation(self, policy: _Doubles, visitation: _Doubles, *, discount: float) -> None: ...

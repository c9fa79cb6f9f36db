"""The kinds of effect that claims are about.

Each takes a table with a row per run. Runs that share an environment and a seed start from the same
random numbers, so each such block gives one value, and the blocks are what is resampled.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fqi.analysis.statistics import Estimate, estimate

Effect = Callable[[pd.DataFrame], Estimate]


def mean(column: str) -> Effect:
    return _over_blocks(lambda block: block[column].mean(skipna=False))


def difference(column: str, setting: str, first: object, second: object) -> Effect:
    """`column` where `setting` is `first`, minus where it is `second`."""

    def of(block: pd.DataFrame) -> float:
        at = [block[column][block[setting] == x].mean(skipna=False) for x in (first, second)]
        return float(at[0] - at[1])

    return _over_blocks(of)


def slope(column: str, setting: str) -> Effect:
    """The least-squares change in `column` for each doubling of `setting`."""

    def of(block: pd.DataFrame) -> float:
        x = np.log2(block[setting].to_numpy(float))
        x -= x.mean()
        return float(x @ block[column].to_numpy(float) / (x @ x))

    return _over_blocks(of)


def correlation(first: str, second: str) -> Effect:
    """Spearman's. It is 0 in a block where either column does not vary."""

    def of(block: pd.DataFrame) -> float:
        if (block[[first, second]].nunique() == 1).any():
            return 0.0
        return float(stats.spearmanr(block[first], block[second]).statistic)

    return _over_blocks(of)


def share(column: str, values: Collection[Any]) -> Effect:
    """Of the runs, with Clopper and Pearson's interval: a bootstrap of no events has no width.

    Unlike the others, it takes the runs of a block to be independent.
    """

    def effect(runs: pd.DataFrame) -> Estimate:
        test = stats.binomtest(int(runs[column].isin(values).sum()), len(runs))
        return Estimate(float(test.statistic), *map(float, test.proportion_ci()))

    return effect


def _over_blocks(value_of: Callable[[pd.DataFrame], float]) -> Effect:
    def effect(runs: pd.DataFrame) -> Estimate:
        blocks = {key: value_of(block) for key, block in runs.groupby(["env", "seed"])}
        return estimate(list(blocks.values()), [env for env, _ in blocks])

    return effect

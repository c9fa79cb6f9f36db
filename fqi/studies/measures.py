"""From the logs of a study's runs to the few numbers per run that its claims are about."""

import numpy as np
import pandas as pd

from fqi.analysis.columns import setting_names
from fqi.studies.designs import Preset

LAST_ITERATIONS = 50
LOGGED = (
    *("returns_normalized", "q_error_max", "ground_truth_error_max", "validation_loss_sampling"),
    *("weight_entropy_normalized", "distributional_shift_tv"),
)

_SMALLEST = 1e-12  # of a loss or an error, so that an exact fit has a logarithm


def measure(results: pd.DataFrame, preset: Preset) -> pd.DataFrame:
    """A row per run: its settings, and

    return    the normalised return, as a mean of the last 50 iterations
    excess    log2 of max|Q - Q*| over max|ΠQ* - Q*|, over the same iterations
    log_loss  log10 of the on-policy validation loss, as a mean of the whole run
    entropy   the normalised entropy of the weights, likewise
    shift     the total variation between successive weights, likewise

    A run whose Q overflowed counts by its iterations until then.
    """

    def mean(column: str, rows: pd.DataFrame = results) -> pd.Series:
        return rows.groupby("run")[column].mean()

    last = results.groupby("run").tail(LAST_ITERATIONS)
    runs = results.drop_duplicates("run").set_index("run")[["status", *setting_names(results)]]
    error, best = (mean(x, last).clip(_SMALLEST) for x in ("q_error_max", "ground_truth_error_max"))
    return runs.assign(
        **{"return": mean("returns_normalized", last)},
        excess=np.log2(error / best),
        log_loss=np.log10(mean("validation_loss_sampling").clip(_SMALLEST)),
        entropy=mean("weight_entropy_normalized"),
        shift=mean("distributional_shift_tv"),
        width=runs.arch.str.extract(r"^(\d+)", expand=False).astype(float),
        network=runs.arch.isin(preset.networks),
        narrowest=runs.arch == preset.networks[0],
        widest=runs.arch == preset.networks[-1],
    )

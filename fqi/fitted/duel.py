"""A short cut for the main job: the fused projector against the built-in adversary, on exact data.

A refresh through a Slot builds a Context's tables and checks each of them, which costs as much as
the adversary itself. Where no other part could look in between, the two kernels take turns here.
"""

import numpy as np

from fqi import _core
from fqi.fitted.context import Context
from fqi.fitted.feed import Data
from fqi.fitted.parts import Parts
from fqi.fitted.projectors import Batch, Monitor
from fqi.fitted.weighting import Adversary, AveragedAdversary
from fqi.mdp import Table
from fqi.mdp.samples import Numbers


def applies(ctx: Context, parts: Parts, data: Data) -> bool:
    """Whether only the adversary asks for pauses, and its answers are the weights as they stand."""
    periods = [slot.options["every"] is not None for slot in (parts.scheme, parts.data, parts.stop)]
    return (
        type(parts.scheme.instance) in (Adversary, AveragedAdversary)
        and periods == [True, False, False]
        and ctx._plan.backend == "fused"
        and len(ctx._learner.estimators) == 1
        and data.samples is None
        and not (parts.data.options["minibatches"] or ctx.settings.weight_states_only)
    )


def fight(ctx: Context, parts: Parts, data: Data, weight: Numbers, monitor: Monitor) -> Table:
    """Fit from a refresh until the projection ends, or Q or the weights stop being finite.

    This advances the adversary's state, and returns its last answer. The loop's own checks deal
    with what is not finite.
    """
    adversary, every = parts.scheme.instance, parts.scheme.options["every"]
    settings, network, dynamics = ctx.settings, ctx._learner.estimators[0], ctx.mdp._dynamics
    batch = Batch(data.batch.state, data.batch.action, data.targets[0], weight.copy())
    while True:
        network.fit(batch, min(every, settings.max_project_steps - monitor.steps), monitor)
        if monitor.stopped or monitor.steps == settings.max_project_steps:
            break
        error = network.q()
        if not _core.duel.pay(
            error.ravel(), data.pair, batch.target, ctx._plan.max_q, adversary.exponent
        ):
            break
        visitation = np.empty_like(error)
        dynamics.adversary(
            error,
            adversary.q,
            visitation,
            ent_wt=ctx.ent_wt,
            stop_below=adversary.tolerance(ctx),
            visitation_discount=settings.visitation_discount,
            threads=ctx._plan.threads,
        )
        if not _core.duel.weigh(adversary.respond(visitation).ravel(), data.pair, batch.weight):
            break
    answer: Table = adversary.answer
    return answer

"""One projection: gradient steps, with pauses where the data, scheme or stopping rule asks."""

import math
from collections.abc import Sequence

import numpy as np

from fqi.checks import switch
from fqi.fitted import duel, weigher
from fqi.fitted.context import Context
from fqi.fitted.feed import Feed
from fqi.fitted.parts import Parts
from fqi.fitted.projectors import Batch, Monitor
from fqi.fitted.randomness import random_stream
from fqi.fitted.targets import Target

_DRAWS_AT_ONCE = 2**20


class Projection:
    """`prepare`, then `run`, once per iteration. `data` and `weights` are the latest."""

    def __init__(self, ctx: Context, parts: Parts) -> None:
        self._ctx, self._parts, self._feed = ctx, parts, Feed(parts.data)
        self._minibatches = parts.data.options["minibatches"] and ctx.settings.optimizer != "lstsq"
        self._rng = random_stream(ctx.settings.seed, "minibatches")

    def prepare(self, targets: Sequence[Target]) -> None:
        """Get the first data and weights."""
        self._targets = targets
        self._refresh(data=True, scheme=True)
        self._is_duel = duel.applies(self._ctx, self._parts, self.data)

    def run(self) -> None:
        """Fit until a rule or the last step ends it, then go back to any step that was kept."""
        ctx, parts, settings = self._ctx, self._parts, self._ctx.settings
        limits = settings.atol, settings.rtol
        atol, rtol = limits if parts.stop.options["until_settled"] else (-math.inf, -math.inf)
        monitors = [Monitor(atol, rtol, settings.min_project_steps) for _ in self._targets]
        parts.stop.renew()
        while True:
            self._fit(monitors)
            last = ctx.fit_step == settings.max_project_steps or all(m.stopped for m in monitors)
            if not math.isfinite(ctx._learner.size) or self._rule_stops(last=last) or last:
                break
            step = ctx.fit_step
            self._refresh(data=parts.data.is_due(step), scheme=parts.scheme.is_due(step))
        if ctx._kept_step is not None:
            for estimator in ctx._learner.estimators:
                estimator.restore()
            ctx._learner.changed()
            ctx.logger.record_tabular("validation_stop_step", ctx._kept_step)
            ctx._kept_step = None

    def squared_error(self) -> float:
        """Σ w (Q(s,a) - y)² over all of the data, as a mean over the estimators."""
        each = zip(self._ctx._learner.tables, self.data.targets, self.weights.masses, strict=True)
        return float(np.mean([w @ (q.ravel()[self.data.pair] - y) ** 2 for q, y, w in each]))

    def _refresh(self, *, data: bool, scheme: bool) -> None:
        ctx, slot = self._ctx, self._parts.scheme
        if data:
            self.data = self._feed.fetch(ctx, self._targets)
        if scheme or (data and self._answer.ndim == 1):  # an answer per row goes with its rows
            self._answer: np.ndarray = weigher.accept(slot(ctx), slot, ctx)
        if data or scheme:
            self._weigh()

    def _weigh(self) -> None:
        ctx, relative = self._ctx, self._parts.scheme.options["relative"]
        self.weights = weigher.weigh(self._answer, self.data, relative=relative)
        ctx.weights, ctx.validation_weights = self.weights.table, self.weights.validation

    def _steps_to_next_pause(self) -> int:
        step, settings, parts = self._ctx.fit_step, self._ctx.settings, self._parts
        unwatched = max(0, settings.min_project_steps - 1 - step)
        steps = min(
            settings.max_project_steps - step,
            parts.data.steps_until_due(step),
            parts.scheme.steps_until_due(step),
            unwatched + parts.stop.steps_until_due(step + unwatched),
            _DRAWS_AT_ONCE // settings.batch_size if self._minibatches else math.inf,
        )
        return int(steps)

    def _fit(self, monitors: list[Monitor]) -> None:
        ctx, parts = self._ctx, self._parts
        if self._is_duel:
            answer = duel.fight(ctx, parts, self.data, self.weights.masses[0], monitors[0])
            self._answer = weigher.accept(answer, parts.scheme, ctx)
            self._weigh()
        else:
            self._take_steps(self._steps_to_next_pause(), monitors)
        ctx._learner.changed()
        ctx.fit_step = max(monitor.steps for monitor in monitors)
        mean_loss = sum(monitor.loss for monitor in monitors) / len(monitors)
        ctx.loss = mean_loss * ctx.value_scale**2

    def _take_steps(self, steps: int, monitors: list[Monitor]) -> None:
        ctx, data = self._ctx, self.data
        for i, monitor in enumerate(monitors):
            if monitor.stopped:
                continue
            weight, draws = self.weights.masses[i], None
            if self._minibatches:
                # Rows are drawn by their share, so only the rest of their weight is left to apply.
                share, size = data.shares[i], ctx.settings.batch_size
                draws = self._rng.choice(len(share), (steps, size), p=share)
                weight = weight / np.where(share > 0, share * size, 1)
            batch = Batch(data.batch.state, data.batch.action, data.targets[i], weight)
            ctx._learner.estimators[i].fit(batch, steps, monitor, draws)

    def _rule_stops(self, *, last: bool) -> bool:
        """The rule sees the last step too, in case it wants to keep that one."""
        ctx, rule = self._ctx, self._parts.stop
        due = rule.is_due(ctx.fit_step) and ctx.fit_step >= ctx.settings.min_project_steps
        if not (due or last):
            return False
        answer = rule(ctx)
        with rule.blamed():
            return answer is not None and switch("its answer", answer)

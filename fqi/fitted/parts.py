"""The slots of one run, each with the options that its kind of part may set."""

from fqi.fitted.plan import Plan
from fqi.fitted.projectors.choice import is_squared_error
from fqi.fitted.randomness import random_stream
from fqi.fitted.slot import Slot
from fqi.registry import Part


class Parts:
    """Building them checks their arguments. `loss` is None for the squared error."""

    def __init__(self, plan: Plan) -> None:
        def slot(part: Part, **defaults: object) -> Slot:
            return Slot(part, random_stream(plan.settings.seed, part.kind), defaults)

        self.operator = slot(plan.operator, estimators=1)
        self.data = slot(plan.data, every=None, minibatches=False)
        self.scheme = slot(plan.scheme, every=None, relative=False)
        self.loss = None if is_squared_error(plan.loss) else slot(plan.loss)
        self.stop = slot(plan.stop, every=1, until_settled=False)
        self.diagnostics = [slot(part) for part in plan.diagnostics]

    def all(self) -> list[Slot]:
        """In the order in which an iteration first calls them."""
        slots = [self.operator, self.data, self.scheme, self.loss, self.stop, *self.diagnostics]
        return [slot for slot in slots if slot]

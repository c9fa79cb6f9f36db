"""An environment to copy and edit, written as a step function. Run it with

    fqi sweep --env envs/inventory.py:make 'envs/inventory.py:make(capacity=20)'

A shop orders stock each morning, which arrives the next. A state is the stock on the shelf and
whether the day is busy. fqi finds the states by trying every order from the empty shop.
"""

import fqi

PRICE, COST, DELIVERY, STORAGE = 1.0, 0.4, 0.5, 0.05
DEMAND = {"quiet": {0: 0.3, 1: 0.5, 2: 0.2}, "busy": {2: 0.4, 3: 0.4, 4: 0.2}}
TOMORROW = {"quiet": {"quiet": 0.8, "busy": 0.2}, "busy": {"quiet": 0.4, "busy": 0.6}}

State = tuple[int, str]


def make(capacity: int = 8) -> fqi.MDP:
    def step(state: State, order: int) -> list[tuple[float, State, float, bool]]:
        stock, day = state
        if stock + order > capacity:
            return []  # no outcomes: this order is not allowed
        costs = COST * order + DELIVERY * (order > 0) + STORAGE * stock
        outcomes = []  # probability, next state, reward, done
        for demand, p_demand in DEMAND[day].items():
            sold = min(stock, demand)
            for next_day, p_day in TOMORROW[day].items():
                next_state = (stock - sold + order, next_day)
                outcomes.append((p_demand * p_day, next_state, PRICE * sold - costs, False))
        return outcomes

    return fqi.MDP.from_step(
        step,
        start=(0, "quiet"),
        actions=range(capacity + 1),
        features=lambda state: [state[0] / capacity, state[1] == "busy"],
    )

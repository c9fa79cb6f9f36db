"""The built-in agents by name, as plain data."""

from fqi.registry import Entry, Registry


def _entry(location: str, summary: str) -> Entry:
    return Entry(f"fqi.deep.agents.{location}", summary)


AGENTS = Registry(
    "agent",
    "fqi.agents",
    {
        "dqn": _entry("dqn:DQN", "deep Q-learning, with parts that combine freely"),
        "c51": _entry("dqn:C51", "dqn with a categorical distribution of returns"),
        "qrdqn": _entry("dqn:QRDQN", "dqn with quantiles of the return"),
        "rainbow": _entry("dqn:Rainbow", "c51, double, dueling, noisy, 3-step and prioritized"),
        "a2c": _entry("a2c:A2C", "synchronous advantage actor-critic"),
        "td-lambda": _entry("td_lambda:TDLambda", "an expert's values by TD(λ), with interference"),
        "empowerment": _entry("empowerment:Empowerment", "seeks control, and ignores the reward"),
        "a3c": _entry("a3c:A3C", "asynchronous actor-critic, whose processes send data"),
        "a3c-grad": _entry("a3c:A3CGrad", "a3c, whose processes send gradients"),
        "elastic": _entry("elastic:Elastic", "actor-critics in processes, coupled to a master"),
        "sac": _entry("twin_q:SAC", "soft actor-critic, for continuous actions"),
        "sop": _entry("twin_q:SOP", "sac with fixed noise in place of the entropy term"),
        "gcsl": _entry("gcsl:GCSL", "goal-conditioned supervised learning"),
    },
)

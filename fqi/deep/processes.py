"""The steps of an agent whose environments are in other processes.

A process plays with its own copy of a network, sends a report, and waits for weights in return.
The learner answers whichever is ready, one at a time. So each pipe holds one report at most, nobody
reads weights that are half written, and there is no lock that a dying process could take with it.
Only NumPy arrays are sent: torch would pass a tensor through shared memory.
"""

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor, nn

from fqi.checks import Interval
from fqi.deep.agent import Context, RunState
from fqi.deep.plan import Plan
from fqi.deep.step import Array, Environments, Flags, Step
from fqi.learning.devices import seeded_torch
from fqi.worker import Parent, Worker, WorkerDied

PROCESSES = Interval(1, 256)

Weights = dict[str, Array]


class Report(NamedTuple):
    """What a process has done since its last report."""

    process: int
    steps: int
    games: list[tuple[int, float]]  # after how many of those steps each ended, and its score
    recorded: dict[str, list[float]]
    content: Any


class Player:
    """A process's environments, with a count of their steps and games."""

    def __init__(self, envs: Environments) -> None:
        self._envs, self._scores = envs, np.zeros(len(envs.observation))
        self.steps = 0
        self.games: list[tuple[int, float]] = []

    @property
    def observation(self) -> Array:
        return self._envs.observation

    @property
    def allowed(self) -> Flags | None:
        return self._envs.allowed

    def step(self, action: Array) -> Step:
        step = self._envs.step(action)
        self.steps += len(action)
        self._scores += step.score
        self.games += [(self.steps, score) for score in self._scores[step.reset].tolist()]
        self._scores[step.reset] = 0
        return step


@dataclass(frozen=True)
class Work:
    """`play` yields the content of each report. Its network has new weights when it goes on."""

    make_network: Callable[[Context], nn.Module]
    play: Callable[[Context, Any, Player], Iterator[Any]]


class _Failure(NamedTuple):
    message: str
    trace: str
    overflowed: bool


def learn_from_processes(
    ctx: Context,
    work: Work,
    *,
    receive: Callable[[Report], None],
    network_for: Callable[[int], nn.Module],
) -> Generator[None, None, None]:
    """An `own_loop`, which yields after answering each report. No process outlives it.

    `receive` learns from a report. Its process then goes on with the weights of `network_for` it.
    """

    def send_weights(process: int) -> None:
        workers[process].send((ctx.env_steps, weights_of(network_for(process))))

    with _started(work, ctx) as workers:
        for process in range(len(workers)):
            send_weights(process)
        try:
            for report in _reports(workers):
                _count(report, ctx)
                receive(report)
                send_weights(report.process)
                yield
        except (GeneratorExit, FloatingPointError):  # the run has finished, or diverged
            for worker in workers:
                worker.pipe.close()  # on which it closes its environments, and leaves
            for worker in workers:
                worker.stop()
            raise


def weights_of(network: nn.Module) -> Weights:
    """Parameters and buffers, as they are sent."""
    return as_arrays(network.state_dict().items())


def as_arrays(tensors: Iterable[tuple[str, Tensor]]) -> Weights:
    return {name: tensor.numpy(force=True) for name, tensor in tensors}


def load_weights(network: nn.Module, weights: Mapping[str, Array]) -> None:
    """Whatever `weights` does not name stays as it is."""
    network.load_state_dict({k: torch.from_numpy(x) for k, x in weights.items()}, strict=False)


@contextmanager
def _started(work: Work, ctx: Context) -> Iterator[list[Worker]]:
    """Processes that are all ready, so that none has a head start."""
    plan = replace(ctx.plan, inputs={}, problem=replace(ctx.plan.problem, oracle=None))
    seeds = ctx.rng.integers(2**63, size=ctx.settings.processes).tolist()
    with ExitStack() as stack:
        workers = []
        for _ in seeds:
            worker = Worker()
            workers.append(worker)
            stack.callback(worker.stop, grace_seconds=0)
        for process, (worker, seed) in enumerate(zip(workers, seeds, strict=True)):
            _receive(worker, process)
            own = replace(plan, values=plan.values | {"seed": seed})
            # Unlike pickle, this also carries a lambda, or a function of a script or a notebook.
            job = CloudpickleWrapper(partial(_play, work, own, process))  # type: ignore[type-var]
            try:
                worker.send(partial(_guarded, job))
            except Exception as error:
                raise ValueError(f"env and arch must go to other processes: {error}") from error
        for process, worker in enumerate(workers):
            _receive(worker, process)
        yield workers


def _reports(workers: list[Worker]) -> Iterator[Report]:
    while True:
        ready = wait([worker.pipe for worker in workers])
        for process, worker in enumerate(workers):
            if worker.pipe in ready:
                yield _receive(worker, process)


def _receive(worker: Worker, process: int) -> Any:
    try:
        message = worker.receive()
    except WorkerDied as death:
        raise RuntimeError(f"process {process} died ({death.args[0]})") from None
    if isinstance(message, _Failure):
        kind = FloatingPointError if message.overflowed else RuntimeError
        error = kind(f"process {process} raised {message.message}")
        error.add_note(message.trace)
        raise error
    return message


def _count(report: Report, ctx: Context) -> None:
    scores = [score for _, score in report.games]
    ctx.count(report.steps, scores)
    for name, values in {**report.recorded, f"returns_process_{report.process}": scores}.items():
        for value in values:
            ctx.record(name, value)


def _guarded(job: Any, parent: Parent) -> _Failure | None:
    try:
        job.fn(parent)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return _Failure(message, traceback.format_exc(), isinstance(error, FloatingPointError))
    return None


def _play(work: Work, plan: Plan, process: int, parent: Parent) -> None:
    """A process's whole life. Its plan has a seed of its own."""
    state = RunState()
    ctx = Context(plan, torch.device("cpu"), np.random.default_rng(plan.seed("agent")), state)
    envs = plan.problem.make(ctx.settings.num_envs, plan.seed("envs"))
    with closing(envs), seeded_torch(plan.seed("torch"), ctx.device):
        network, player = work.make_network(ctx), Player(envs)
        parent(None)
        state.env_steps, weights = parent.receive()
        load_weights(network, weights)
        for content in work.play(ctx, network, player):
            recorded = {name: list(map(float, values)) for name, values in state.recorded.items()}
            parent(Report(process, player.steps, player.games, recorded, content))
            player.steps, player.games = 0, []
            state.recorded.clear()
            state.env_steps, weights = parent.receive()
            load_weights(network, weights)

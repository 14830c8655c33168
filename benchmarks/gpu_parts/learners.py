"""These parts check each learner's worker on the device, and time its updates."""

import warnings
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import Weights
from playfield.benchmarks.gpu_parts.bench import Bench
from playfield.benchmarks.gpu_parts.cases import CASES
from playfield.benchmarks.gpu_parts.trainee import Trainee
from playfield.benchmarks.wkv_peers import time_in_turns
from playfield.learners.core.data_parallel import DataParallel

UPDATES = 8  # in one call, which is enough to record a graph, check it and replay it
LOSS_BOUND = 0.03
REPEAT_BOUND = 0.05  # a GPU's sums have no fixed order, and bf16 magnifies the difference
UPDATE_BOUNDS = {"fp32": 0.1, "fp16": 0.1, "bf16": 0.2}  # cuDNN's fp32 has only fp16's digits
# With so large an epsilon a step is in proportion to the gradient, so a wrong one would show.
_LINEAR_STEPS: dict[str, Any] = {"adam_epsilon": 1, "learning_rate": 0.003}


def _steady(algo: str, device: str, precision: str, **settings: Any) -> Trainee:
    """Return a small trainee whose updates depend on nothing but its weights and batches."""
    case = CASES[algo]
    trainee = Trainee(
        algo, device, precision, **_LINEAR_STEPS, **case.small, **case.steady, **settings
    )
    if precision == "fp16":  # which would skip its first steps, until the loss scale has settled
        weights, state = trainee.worker.save()
        scales = {name: np.array(256.0) for name in state if name.endswith(".loss_scale")}
        trainee.worker.restore(weights, state | scales)
    return trainee


class _Learned(NamedTuple):
    """This is what some updates did."""

    losses: np.ndarray
    steps: np.ndarray  # of the weights, some of which also move by other means than gradients
    gradients: np.ndarray  # Adam's running means of them

    def gap(self, expected: "_Learned") -> float:
        """Return the larger relative distance, of the steps or of the gradients."""
        gaps = _gap(self.steps, expected.steps), _gap(self.gradients, expected.gradients)
        return float(np.max(gaps))


def _learn(trainee: Trainee, moments: list[tuple[str, float]] | None = None) -> _Learned:
    """Train in these phases and at these points of the budget, or early and late in each phase."""
    before = _everything(trainee)
    losses = []
    for phase, progress in moments or product(trainee.phases, (0, 0.9)):
        trainee.enter(phase)
        losses.append(trainee.train(UPDATES, progress).metrics["loss"])
    after = _everything(trainee)
    steps = [(after[name] - before[name]).ravel() for name in after if name.endswith("weight")]
    means = [array.ravel() for name, array in after.items() if name.endswith("/exp_avg")]
    return _Learned(np.array(losses), np.concatenate(steps), np.concatenate(means))


def _everything(trainee: Trainee) -> Weights:
    """Curiosity's model is not among the weights that actors get, but in the rest of the state."""
    weights, state = trainee.worker.save()
    return weights | state


def _gap(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _count_changed(saved: tuple[Weights, Weights], again: tuple[Weights, Weights]) -> int:
    pairs = zip(saved, again, strict=True)
    return sum(not np.array_equal(a.get(n, []), b[n]) for a, b in pairs for n in b)


def check(bench: Bench) -> None:
    """Compare the part's algorithm in each precision with the CPU's fp32, and restore it."""
    algo = bench.part
    expected = _learn(_steady(algo, "cpu", "fp32", capture="never"))
    for precision, bound in UPDATE_BOUNDS.items():
        with bench.attempt(precision):
            trainee = _steady(algo, bench.device, precision)
            actual = _learn(trainee)
            bench.check(
                f"{precision}, gap in losses", _gap(actual.losses, expected.losses), LOSS_BOUND
            )
            bench.check(f"{precision}, gap in updates", actual.gap(expected), bound)
            _check_restore(bench, trainee, precision)
            if bench.on_gpu:
                added = _count_waits(trainee, 3 * UPDATES) - _count_waits(trainee, UPDATES)
                bench.check(f"{precision}, waits for the GPU inside updates", added, 0)
            _check_notices(bench, precision, trainee)


def _check_restore(bench: Bench, trainee: Trainee, precision: str) -> None:
    saved = trainee.worker.save()
    on_cpu = _steady(bench.part, "cpu", "fp32")
    restored = _steady(bench.part, bench.device, precision)
    for place, each in (("a CPU", on_cpu), ("its device", restored)):
        each.worker.restore(*saved)
        changed = _count_changed(saved, each.worker.save())
        bench.check(f"{precision}, arrays that a restore on {place} changes", changed, 0)
    actual, expected = (_learn(each, [(each.phases[-1], 0.9)]) for each in (restored, trainee))
    bench.check(f"{precision}, gap in updates after a restore", actual.gap(expected), REPEAT_BOUND)


def _count_waits(trainee: Trainee, updates: int) -> int:
    """Return how often one call waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainee.train(updates, 0.9)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def _check_notices(bench: Bench, what: str, trainee: Trainee) -> None:
    """A learner gives notice when it has fallen back on a slower way."""
    for notice in trainee.notices:
        bench.fail(f"{what}: {notice}")


class _NoMessages(DataParallel):
    """This does the arithmetic of a reduction to which the other learners add nothing."""

    @override
    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        return tensor


def check_collectives(bench: Bench) -> None:
    """Train each learner as one of two, in a group that has only itself. Every message then passes
    through NCCL, which refuses two ranks on one GPU, and should come back as it was."""
    parallel = DataParallel()
    parallel.join(str(Path("store").resolve()), "127.0.0.1", torch.device(bench.device), 60)
    parallel.size = 2
    for algo in CASES:
        with bench.attempt(algo):
            links = parallel, _NoMessages(0, 2)
            trainees = [_steady(algo, bench.device, "auto", parallel=link) for link in links]
            actual, expected = map(_learn, trainees)
            bench.check(f"{algo}, gap in updates", actual.gap(expected), REPEAT_BOUND)


def time_updates(bench: Bench) -> None:
    """Compare the captured updates of each `cluster` preset with eager ones, and time both, with
    the decoding and copying of their batches. Noise and dropout are on, and must be drawn alike."""
    for algo in CASES:
        with bench.attempt(algo):
            _race(bench, algo)


def _race(bench: Bench, algo: str) -> None:
    settings = _LINEAR_STEPS | ({} if bench.on_gpu else dict(CASES[algo].small))
    eager, captured = (
        Trainee(algo, bench.device, capture=c, **settings) for c in ("never", "auto")
    )
    updates = eager.config.publish_every_updates if bench.on_gpu else 1
    for phase in eager.phases:
        what = f"{algo}, {phase}" if len(eager.phases) > 1 else algo
        moments = [(phase, progress) for progress in (0, 0.1, 0.85, 0.9)]
        gap = _learn(captured, moments).gap(_learn(eager, moments))
        bench.check(f"{what}, gap between captured and eager updates", gap, REPEAT_BOUND)
        eager.train(updates, 0.9)  # so that both reach the next phase with the same history
        share = captured.train(updates, 0.9).metrics["captured_updates"]
        if bench.on_gpu:  # a CPU compiles only in a long run
            bench.check(f"{what}, share of updates that are not replays", 1 - share, 0.1)
        jobs = {"eager": eager, "captured": captured}
        ms = time_in_turns({n: partial(each.train, updates, 0.9) for n, each in jobs.items()}, 0)
        bench.note(
            f"{what}: {ms['captured'] / updates:.2f} ms an update, and "
            f"{ms['eager'] / updates:.2f} with --capture never"
        )
    _check_notices(bench, algo, captured)

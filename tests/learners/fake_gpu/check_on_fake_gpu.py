"""Learners and policies on the fake GPU. test_fake_gpu.py runs these, in a process of their own."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playfield.actors.interfaces import ActorContext, TimeStep
from playfield.actors.policy import PolicyContext
from playfield.actors.runner import PolicyRunner
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.factories import make_learner, make_policy
from playfield.learners.core.updater import Updater
from playfield.learners.core.worker import LearnerWorker
from playfield.replay.table import Reader

from fake_gpu import CUDA, gpu, plug_in

plug_in()

# The most launches in one update of each phase, in bf16. Each costs a GPU some microseconds, even
# inside a graph, so raise one only for a reason.
BUDGETS = {
    "rainbow": {"train": 360},
    "a2c": {"train": 590},
    "dt-rwkv": {"train": 450},
    "styles": {"train": 460},
    "curiosity": {"model": 315, "controller": 710},
}
RANDOM = {"rainbow": {"noisy": True}, "dt-rwkv": {"dropout": 0.1}, "styles": {"shift_pixels": 2}}


def test_the_fake_refuses_and_notices_what_a_gpu_would():
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    for mistake in (lambda: here + there, lambda: there.normal_(generator=torch.Generator())):
        with pytest.raises(RuntimeError, match="CPU"):
            mistake()
    waits = [there.sum().item, there.tolist, there.nonzero, here.cuda, lambda: there[there > 0]]
    for wait in [*waits, lambda: torch.tensor([1.0], device="cuda"), lambda: bool(there[0])]:
        with gpu.watching() as seen:
            wait()
        assert len(seen.waits) == 1, wait
    with gpu.watching() as seen, torch.autocast("cuda", torch.bfloat16):
        product = there[None] @ there[:, None]
        total = product.sum()  # which only CUDA's rules turn into fp32
    assert (seen.launches, seen.waits) == (["_to_copy", "_to_copy", "mm", "sum"], [])
    assert (product.dtype, total.dtype, total.device) == (torch.bfloat16, torch.float32, CUDA)


class Twin(DataParallel):
    """One of two learners, whose other has the same batches."""

    def _reduce(self, tensor, operation):
        assert tensor.is_cuda and tensor.is_contiguous()  # as NCCL needs
        return tensor.mul_(2) if operation == torch.distributed.ReduceOp.SUM else tensor


@pytest.mark.parametrize(("precision", "learners"), [("bf16", 1), ("fp16", 1), ("bf16", 2)])
def test_an_update_never_waits_and_keeps_to_its_budget(case, precision, learners):
    config = case.configure(**RANDOM.get(case.algo, {}))
    context = LearnerContext(case.spec, 0, CUDA, precision, Twin(0, learners))
    learner = make_learner(config, context)
    batch = {name: x.cuda() for name, x in case.make_batch(np.random.default_rng(0)).items()}
    for phase, budget in BUDGETS[case.algo].items():
        learner.begin_phase(phase)
        learner.learn(batch, 0)  # which calibrates, and builds the optimizer's state
        for progress in (0, 0.9):
            with gpu.watching() as seen:
                loss = learner.learn(batch, progress)["loss"]
            assert seen.waits == [] and loss.is_cuda and loss.isfinite()
            if (precision, learners) == ("bf16", 1):
                assert budget / 2 < len(seen.launches) <= budget


def test_a_captured_update_is_one_graph_and_equals_the_eager_one(case, caplog):
    one_branch = {"rainbow": {"target_sync_updates": 100}, "styles": {"steps": 100}}
    settings = RANDOM.get(case.algo, {}) | one_branch.get(case.algo, {})
    precision = "fp16" if case.algo == "rainbow" else "bf16"
    context = LearnerContext(case.spec, 0, CUDA, precision)
    learners = [
        make_learner(case.configure(capture=capture, **settings), context)
        for capture in ("never", "auto")
    ]
    eager, captured = map(Updater, learners)
    batch = {name: x.cuda() for name, x in case.make_batch(np.random.default_rng(0)).items()}
    for phase in BUDGETS[case.algo]:
        for learner in learners:
            learner.begin_phase(phase)
        captured.disturb()
        for update in range(8 if phase == "controller" else 6):
            expected = eager.learn(batch, update / 30)["loss"].item()
            with gpu.watching() as seen:
                loss = captured.learn(batch, update / 30)["loss"]
            assert loss.item() == pytest.approx(expected, rel=0.02, abs=1e-3, nan_ok=True)
        assert seen.waits == [] and "graph" in seen.launches and len(seen.launches) < 35
    assert not caplog.records


class Repeats(Reader):
    def __init__(self, case):
        rng = np.random.default_rng(0)
        self.arrays = [{n: x.numpy() for n, x in case.make_batch(rng).items()} for _ in range(3)]
        self.priorities = []

    def take(self, count):
        decoders = (partial(lambda own, _: own, self.arrays[n % 3]) for n in range(count))
        return [SimpleNamespace(decode=each) for each in decoders]

    def held_out(self):
        for_styles = {"episode": np.arange(8) // 4, "late": np.arange(40).reshape(8, 5) % 5 > 1}
        arrays = self.arrays[0] | for_styles
        return [SimpleNamespace(decode=lambda _: arrays)]

    def update(self, batches, priorities):
        self.priorities += priorities.tolist()


def make_worker(case, device):
    # With a large epsilon a step is in proportion to the gradient, and rounding stays small.
    config = case.configure(adam_epsilon=1, learning_rate=0.05, capture="never")
    learner = make_learner(config, LearnerContext(case.spec, 0, torch.device(device)))
    reader = Repeats(case)
    return LearnerWorker(learner, dict.fromkeys(BUDGETS[case.algo], reader)), reader


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=2e-3, atol=1e-4, err_msg=name)


def test_a_worker_trains_saves_and_restores_as_on_a_cpu(case):
    def train(worker, phase):
        worker.begin_phase(phase, 1, None)
        trained = worker.train(2, 0.5)
        assert trained.notices == []
        return trained.metrics | trained.weights | {"data_wait": 0}

    (on_cpu, cpu_reader), (on_gpu, gpu_reader) = (make_worker(case, d) for d in ("cpu", "cuda"))
    for phase in BUDGETS[case.algo]:
        assert_close(train(on_gpu, phase), train(on_cpu, phase))
    assert_close(on_gpu.validate(), on_cpu.validate())
    np.testing.assert_allclose(gpu_reader.priorities, cpu_reader.priorities, rtol=2e-3)

    saved = {"cpu": on_gpu.save(), "cuda": on_cpu.save()}  # each opens on the other device
    expected = train(on_cpu, phase)
    for device, (weights, state) in saved.items():
        restored, _ = make_worker(case, device)
        restored.restore(weights, state)
        np.testing.assert_equal(restored.save(), (weights, state))
        assert_close(train(restored, phase), expected)


def test_a_call_waits_no_more_often_for_more_updates(case):
    worker, _ = make_worker(case, "cuda")
    worker.train(2, 0.9)
    waits = []
    for updates in (1, 3):
        with gpu.watching() as seen:
            worker.train(updates, 0.9)
        waits.append(seen.waits)
    assert waits[0] == waits[1]


@pytest.mark.parametrize("streams", [None, range(3)], ids=["evaluating", "training"])
def test_a_policy_acts_as_on_a_cpu(case, streams):
    config = case.configure()
    learner = make_learner(config, LearnerContext(case.spec, 0))
    learner.learn(batch := case.make_batch(np.random.default_rng(0)), 0)
    frames = batch.get("obs", batch.get("frames")).flatten(0, -2).numpy()

    frames = np.resize(frames, (42, frames.shape[1]))

    def play(device, dtype=torch.float32):
        policy = make_policy(config, PolicyContext(case.spec, 0, torch.device(device), dtype))
        runner = PolicyRunner(policy, ActorContext(0, 1, streams, 3))
        runner.load(learner.weights())
        state, played = runner.initial_state(3), {}
        for step, obs in enumerate(frames.reshape(7, 3, case.spec.obs.stack, -1)):
            timestep = TimeStep(obs, np.ones(3), np.arange(3) >= step, np.ones(3, np.int64))
            played |= {f"{step} {n}": x for n, x in runner.outputs(timestep, state).items()}
            action, extras, state = runner.act(timestep, state)
            played |= {f"{step} {n}": x for n, x in (extras | {"action": action}).items()}
        assert (runner._captured.replays > 0) == (device == "cuda" and streams is not None)
        return played

    expected = play("cpu")
    assert_close(play("cuda"), expected)
    in_bf16 = play("cuda", torch.bfloat16)
    assert in_bf16.keys() == expected.keys() and all(np.isfinite(x).all() for x in in_bf16.values())

"""A captured function does what the function does, or says why it cannot be captured."""

import itertools
import math
import random
import time
from types import ModuleType, SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from playfield.kernels.capture import (
    Captured,
    captured,
    drawn,
    fastest,
    may_take_shortcuts,
    recomputed,
    varying,
)
from playfield.kernels.capture.rewrites import REWRITES

from helpers import interpret_tapes

CPU = torch.device("cpu")
CALLS = 0
OTHER = ModuleType("other")
OTHER.__file__ = __file__


class Model:
    """Its `twist` changes the input of a small gradient step."""

    shared = 0

    def __init__(self, twist):
        global CALLS
        CALLS = Model.shared = 0
        torch.manual_seed(0)
        random.seed(0)
        self.twist = twist
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.adam = torch.optim.Adam(self.net.parameters(), 0.01, eps=1e-3, fused=True)
        self.count = 0
        self.epsilon = 1.0
        self.mean = torch.zeros(3)
        self.table = np.zeros((30_000, 3), np.float32)
        self.history = []
        self.rng = np.random.default_rng(0)
        self.generator = torch.Generator().manual_seed(0)

    def step(self, values):
        x = self.twist(self, values["x"], values["progress"])
        self.adam.zero_grad()
        loss = (self.net(x) - 1).square().mean()
        loss.backward()
        self.adam.step()
        self.count += 1
        return {"loss": loss.detach(), "seen": x.sum(), "count": 2 * self.count}


def run(twist, mode, calls=40, rows=lambda call: 5, make=Model, **options):
    model = make(twist)
    function = Captured("the step", model.step, model, CPU, mode, **options)
    inputs = torch.Generator().manual_seed(1)
    results = []
    for call in range(calls):
        x = torch.randn(rows(call), 3, generator=inputs)
        results.append(dict(function({"x": x, "progress": call / calls}, call / calls)))
    return function, [results, model.net.state_dict(), model.count, model.epsilon, model.mean]


def assert_as_eager(twist, **options):
    function, actual = run(twist, "always", **options)
    torch.testing.assert_close(actual, run(twist, "never", **options)[1], rtol=1e-3, atol=1e-4)
    return function.replays


def decays(model, x, progress):
    model.epsilon = max(0.9 * model.epsilon, 0.2)
    return x * model.epsilon


def rebinds(model, x, progress):
    model.mean = model.mean.lerp(x.mean(0), 0.3)
    return x - model.mean


def counts_in_a_global(model, x, progress):
    global CALLS
    CALLS += 1
    return x + 5 if CALLS % 13 == 0 else x


def changes_a_constant(model, x, progress):
    return x + torch.tensor([1.0, 2.0, 3.0]).mul_(2).unsqueeze_(0)


def rarely_appends(model, x, progress):
    if model.count == 17:
        model.history.append(3)
    return x + sum(model.history)


def counts_its_syncs(model, x, progress):
    if model.count % 13 == 12:
        model.epsilon += 1
    return x * model.epsilon


def rarely_reads_gradients(model, x, progress):
    return x + 9 * model.net[3].weight.grad.sum() if model.count % 13 == 12 else x


def counts_in_a_module(model, x, progress):
    OTHER.calls = OTHER.calls + 1 if model.count else 0
    return x + 5 if OTHER.calls % 13 == 12 else x


CAPTURED = {
    "every second call": lambda model, x, progress: -x if model.count % 2 else x,
    "a count of rare branches": counts_its_syncs,
    "the last call's gradients": rarely_reads_gradients,
    "a module's counter": counts_in_a_module,
    "a test of type": lambda model, x, progress: (
        x * (progress if isinstance(progress, float) else 0)
    ),
    "two conditions": lambda model, x, progress: x + ((progress > 0.2) & (progress < 0.9)),
    "a schedule": lambda model, x, progress: x * (1 - max(0.0, 2 * progress - 1)),
    "a cosine": lambda model, x, progress: x * recomputed(math.cos, 3 * progress),
    "a rare branch": lambda model, x, progress: x + 5 if model.count % 13 == 12 else x,
    "a count in a tensor": lambda model, x, progress: x / (model.count // 7 + 1),
    "a decaying number": decays,
    "a tensor that is bound anew": rebinds,
    "a global counter": counts_in_a_global,
    "a constant changed in place": changes_a_constant,
    "a rare change in Python": rarely_appends,
    "dropout": lambda model, x, progress: nn.functional.dropout(x, 0.3),
    "a generator": lambda model, x, progress: x[torch.randperm(5, generator=model.generator)[:4]],
    "NumPy's draws": lambda model, x, _: x + drawn(model.rng, lambda r: r.random(3, "f4"), CPU),
    "a varying float": lambda model, x, progress: x * varying(min(progress, 0.5) + 1),
}


@pytest.mark.parametrize("twist", CAPTURED)
def test_replays_follow_what_changes_from_call_to_call(twist, monkeypatch, caplog):
    interpret_tapes(monkeypatch)
    assert assert_as_eager(CAPTURED[twist]) >= 22 and not caplog.records


def appends(model, x, progress):
    model.history.append(1)
    return x * len(model.history)


def changes_an_array(model, x, progress):
    model.table += 1
    return x + torch.from_numpy(model.table[-1])


def counts_in_its_class(model, x, progress):
    Model.shared += 1
    return x + 5 if Model.shared % 13 == 0 else x


def holds_an_iterator(model, x, progress):
    model.steps = getattr(model, "steps", None) or itertools.count(1)
    return x + 5 if next(model.steps) % 13 == 0 else x


def assigns_data(model, x, progress):
    model.net[0].weight.data = model.net[0].weight.data.clamp(-0.3, 0.3)
    return x


def draws_by_a_tensor(model, x, progress):
    return x + drawn(model.rng, lambda rng: rng.random(3) < x[0].numpy(), CPU)


REFUSED = {
    "assigns to a tensor's `data`": assigns_data,
    "it reads a tensor's": draws_by_a_tensor,
    "draws depends": lambda model, x, p: x + drawn(model.rng, lambda r: r.random(3) < p, CPU),
    "values in Python (line": lambda model, x, progress: x * x.max().item(),
    "reads a tensor's values": lambda model, x, progress: torch.from_numpy(x.numpy() + 1),
    "values in Python": lambda model, x, progress: -x if x.sum() > 0 else x,
    "size depends": lambda model, x, progress: x + x[x > 0].sum(),
    "draws from `rng`": lambda model, x, progress: x + 5 * (model.rng.random() < 0.05),
    "draws from `random`": lambda model, x, progress: x + 5 * (random.random() < 0.05),
    "changes `history`": appends,
    "changes `table`": changes_an_array,
    "shared": counts_in_its_class,
    "an iterator, `steps`": holds_an_iterator,
    "exact value": lambda model, x, progress: x * math.cos(progress),
    "constants differ": lambda model, x, progress: x + 1e-9 * (time.time() % 1),
    "depend on a tensor": lambda model, x, progress: torch.bernoulli(x.sigmoid()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_replay_could_repeat_runs_eagerly_and_says_why(reason, monkeypatch, caplog):
    interpret_tapes(monkeypatch)
    assert assert_as_eager(REFUSED[reason]) == 0
    (message,) = caplog.messages
    assert message.startswith("the step runs eagerly") and reason in message


def test_gradients_that_add_up_over_calls_are_not_lost(monkeypatch, caplog):
    class Accumulating(Model):
        def step(self, values):
            if self.count % 2 == 0:
                self.adam.zero_grad()
            loss = self.net(values["x"]).square().mean()
            loss.backward()
            if self.count % 2 == 1:
                self.adam.step()
            self.count += 1
            return {"loss": loss.detach()}

    interpret_tapes(monkeypatch)
    assert assert_as_eager(None, make=Accumulating) == 0 and "keeps gradients" in caplog.text


def test_a_batch_of_another_size_runs_eagerly(monkeypatch):
    interpret_tapes(monkeypatch)
    assert 25 <= assert_as_eager(decays, rows=lambda call: 4 if call % 9 == 8 else 5) < 34


@pytest.mark.parametrize("fault", ["no effect", "one left out", "wrong outputs", "no compiler"])
def test_a_program_that_differs_is_never_used(fault, monkeypatch, caplog):
    class Faulty:
        def __init__(self, recording):
            self.tape = recording.tape

        def program(self, may_start, wait):
            if fault == "no compiler":
                raise OSError("there is no compiler")
            if fault == "one left out":  # a bias, whose step is small beside its size
                first = [layout.shape for layout in self.tape.inputs.values()].index((1,))
                return lambda ins: self.tape.run(
                    [*ins[:first], ins[first].clone(), *ins[first + 1 :]]
                )
            if fault == "no effect":
                return lambda inputs: self.tape.run([each.clone() for each in inputs])
            return lambda inputs: [2 * each for each in self.tape.run(inputs)]

    monkeypatch.setattr(captured, "Compilation", Faulty)
    function, actual = run(rebinds, "always", repeatable=True)
    torch.testing.assert_close(actual, run(rebinds, "never")[1], rtol=0, atol=0)
    assert function.replays == 0 and len(caplog.messages) == 1


def test_a_repeatable_function_switches_at_a_fixed_call_and_only_in_a_long_run(monkeypatch):
    interpret_tapes(monkeypatch)
    limits = {"FIRST_CALL_ON_A_CPU": 4, "CALLS_BETWEEN_LOOKS": 2, "CALLS_BEFORE": 8}
    for name, value in (limits | {"CALLS_LEFT": 30, "REPEATABLE_SWITCH": 20}).items():
        monkeypatch.setattr(captured, f"_{name}", value)
    assert run(rebinds, "auto", 50, repeatable=True)[0].replays == 50 - 19 - 2  # two are checks
    assert run(rebinds, "auto", 30, repeatable=True)[0].replays == 0


@pytest.mark.parametrize("timed", [True, False])
def test_the_faster_way_is_taken_only_if_timing_is_allowed(timed, monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(fastest, "time", SimpleNamespace(thread_time=lambda: now.seconds))

    def function(values):
        now.seconds += 2 if may_take_shortcuts() else 1
        return {"shortcut": may_take_shortcuts()}

    either = Captured("it", function, None, CPU, "never", repeatable=not timed)
    assert [either({}, 0)["shortcut"] for _ in range(30)][-10:] == [not timed] * 10


@pytest.mark.parametrize("name", ["_fused_adam_", "_fused_adamw_"])
def test_the_compilers_adam_equals_torchs(name):
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.5, "eps": 1e-3}
    results = []
    for step in (getattr(torch, name), REWRITES[f"aten.{name}.default"]):
        torch.manual_seed(0)
        tensors = [[torch.rand(9)] for _ in range(4)]
        step(*tensors, [], [torch.tensor(3.0)], **options, amsgrad=False, maximize=False)
        results.append(tensors)
    torch.testing.assert_close(*results)


def test_a_real_compilation_is_right_and_cached_and_leaves_nothing(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert assert_as_eager(CAPTURED["dropout"], calls=12) == 8 and not caplog.records
    monkeypatch.setattr("subprocess.Popen", None)
    assert assert_as_eager(CAPTURED["dropout"], calls=12) == 8 and not caplog.records
    assert len(list(tmp_path.rglob("*.so"))) == 1
    running = (each for each in psutil.Process().children() if each.status() != "zombie")
    assert not [each for each in running if "compiler" in " ".join(each.cmdline())]

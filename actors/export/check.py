"""An exported graph is run under ONNX Runtime beside its policy, on frames of the real env."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from playfield.actors.envs.make import make_envs
from playfield.actors.export.draws import Draws, UnexportableError
from playfield.actors.export.step import DRAW, NEXT_STATE, STATE, PolicyStep, obs_names, output_name
from playfield.actors.interfaces import StateArrays, TimeStep
from playfield.actors.runner import PolicyRunner
from playfield.replay.frames import FrameStack

STEPS = 16
BATCH_SIZES = 1, 5
_TOLERANCE = 1e-3  # as a share of an array's largest value, or of 1; rounding is far below it
_MOST_TIES = 0.05  # the share of actions that may differ, since rounding can break a near tie


def open_session(model: bytes | str) -> Any:
    """Return a one-thread session of ONNX Runtime, which prints nothing and reports to no one."""
    with patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):  # which it reads as it starts
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def check(model: bytes, step: PolicyStep, runner: PolicyRunner) -> int:
    """Return the number of steps that were compared, or raise UnexportableError if they differ.

    At each step, the policy is given the random numbers that the graph has just drawn.
    """
    session = open_session(model)
    played = _random_play(runner)
    agreed: list[bool] = []
    for count in BATCH_SIZES:
        state = {name: np.zeros_like(rows) for name, rows in runner.initial_state(count).items()}
        for number in range(STEPS):
            rows = number + STEPS * np.arange(count)  # each env plays its own stretch
            timestep = TimeStep(*(field[rows] for field in played))
            timestep.is_first[:] |= number == 0
            got = _run(session, step, timestep, state)
            expected, state = _expected(step, runner, timestep, state, got)
            agreed += _compare(got, expected)
    if agreed.count(False) > _MOST_TIES * len(agreed):
        raise _differs("action")
    return STEPS * sum(BATCH_SIZES)


def _random_play(runner: PolicyRunner) -> TimeStep[np.ndarray]:
    """Return consecutive steps of one env, with time as the batch axis."""
    spec = runner.policy.context.spec
    actions = np.random.default_rng(0).integers(
        spec.num_actions, size=(STEPS * max(BATCH_SIZES), 1)
    )
    stack = FrameStack(spec.obs, 1)
    rows = []
    with closing(make_envs(runner.policy.config, [0])) as envs:
        for action in actions:
            step = envs.step(action)
            obs = stack.push(step.frame, step.first)
            rows.append((obs, step.reward.astype(np.float32), step.first.copy(), action))
    return TimeStep(*map(np.concatenate, zip(*rows, strict=True)))


def _run(
    session: Any, step: PolicyStep, timestep: TimeStep[np.ndarray], state: StateArrays
) -> dict[str, np.ndarray]:
    spec = step.policy.context.spec.obs
    views = spec.to_arrays(timestep.obs)
    known = timestep._asdict() | {name: views[view] for view, name in obs_names(spec).items()}
    known |= {STATE + name: rows for name, rows in state.items()}
    results = session.run(None, {each.name: known[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def _expected(
    step: PolicyStep,
    runner: PolicyRunner,
    timestep: TimeStep[np.ndarray],
    carried: StateArrays,
    got: Mapping[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], StateArrays]:
    """Return what the graph should have given, and the policy's next state.

    What follows from torch's own generator cannot be repeated, so it is left out.
    """
    uniforms = (torch.from_numpy(array) for name, array in got.items() if name.startswith(DRAW))
    before = torch.get_rng_state()
    expected: dict[str, np.ndarray] = {}
    with Draws(step.greedy, lambda _: next(uniforms)).in_use():
        state = runner.initial_state(len(timestep.obs))
        for name in step.memory:
            state[name] = state[name].copy()  # it may be a view of the network's weights
            state[name][~timestep.is_first] = carried[name][~timestep.is_first]
        outputs = runner.outputs(timestep, state) if step.has_outputs else {}
        if torch.equal(torch.get_rng_state(), before):
            expected |= {output_name(key): value.copy() for key, value in outputs.items()}
        action, _, next_state = runner.act(timestep, state)
    if torch.equal(torch.get_rng_state(), before):
        expected["action"] = action
        expected |= {NEXT_STATE + name: rows for name, rows in next_state.items()}
    return expected, next_state


def _compare(got: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> list[bool]:
    """Raise if any numbers differ. Return for each env whether the actions agree."""
    agreed = got["action"] == expected["action"] if "action" in expected else np.zeros(0, bool)
    for name, wanted in expected.items():
        if name == "action" or name not in got:  # the graph leaves out state that nothing reads
            continue
        if got[name].shape != wanted.shape:
            raise _differs(name)
        rows = agreed if name.startswith(NEXT_STATE) else ...  # a state may follow the action
        scale = np.abs(wanted[np.isfinite(wanted)], dtype=float).max(initial=1)
        if not np.allclose(got[name][rows], wanted[rows], 0, _TOLERANCE * scale, equal_nan=True):
            raise _differs(name)
    return list(map(bool, agreed))


def _differs(name: str) -> UnexportableError:
    return UnexportableError(
        f"its graph gives another `{name}` than it does; keep all that changes between steps in "
        "the state, and do not branch on the batch size"
    )

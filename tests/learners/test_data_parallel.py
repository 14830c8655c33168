"""Two learners over gloo, against one on the joined batch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.algorithm import Phased
from playfield.learners.core.config.build import build_config
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.device import set_up
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common.errors import WorkerLostError
from playfield.replay.spec import ObsSpec, View

OBS = ObsSpec((View("screen", (1, 36, 36)), View("variables", (3,))), 2)
SPEC = EnvSpec(OBS, 3, False, {})


def together(job, *columns):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(job, *columns))


def make_teams(file=None):
    teams = [DataParallel(rank, 2) for rank in range(2)]
    rendezvous = str(file) if file else ("127.0.0.1", teams[0].open("127.0.0.1"))
    together(
        lambda parallel: parallel.join(rendezvous, "127.0.0.1", torch.device("cpu"), 30), teams
    )
    return teams


def frames(rng, *sizes):
    count = np.prod(sizes)
    views = {
        "screen": rng.integers(256, size=(count, 1296)),
        "variables": rng.normal(9, 9, (count, 3)),
    }
    return OBS.pack(views).reshape(*sizes, -1)


def transitions(rng):
    batch = {name: rng.random(8, "f4") for name in ("returns", "discount", "probability")}
    obs = {name: frames(rng, 8, 2) for name in ("obs_t", "obs_tpn")}
    return batch | obs | {"action": rng.integers(3, size=8)}


def rollout(rng):
    return {
        "obs": frames(rng, 6, 8, 2),
        "action": rng.integers(3, size=(5, 8)),
        "log_prob": -1 - rng.random((5, 8), "f4"),
        "reward": 50 * rng.random((5, 8), "f4"),
        "terminated": rng.random((5, 8)) < 0.2,
        "mask": rng.random((5, 8)) < np.linspace(0.2, 1, 8),  # the halves differ in size
    }


def windows(rng):
    return {
        "frames": frames(rng, 8, 6),
        "action": rng.integers(3, size=(8, 5)),
        "returns": 9 * rng.random((8, 5), "f4"),
        "timestep": rng.integers(9, size=(8, 5)),
        "mask": np.arange(5) < np.sort(rng.integers(1, 6, (8, 1)), axis=0),
    }


def groups(rng):
    return {
        "obs": frames(rng, 8, 5, 2),
        "later": frames(rng, 8, 5, 2),
        "action": rng.integers(3, size=(8, 5)),
        "rewards": rng.random((8, 5, 4), "f4"),
        "reach": rng.integers(1, 5, (8, 5)),
        "not_terminated": rng.random((8, 5)) < 0.8,
        "mask": np.arange(5) < np.sort(rng.integers(1, 6, (8, 1)), axis=0),
    }


def streams(rng):
    """Both phases take it: the state model's, and then the controller's."""
    batch = rollout(rng) | {"first": rng.random((5, 8)) < 0.2}
    foreseen = {"inputs": (20,), "hidden": (4,), "prediction": (3, 3)}
    return batch | {name: -rng.random((5, 8, *shape), "f4") for name, shape in foreseen.items()}


CASES = {
    "curiosity": (streams, 1, {"lstm_units": 4, "model_learning_rate": 0.05, "amsgrad": True}),
    "rainbow": (transitions, 0, {"noisy": False, "target_sync_updates": 2, "max_grad_norm": 0.1}),
    "a2c": (rollout, 1, {"passes": 2, "minibatch_size": None}),
    "dt-rwkv": (
        windows,
        0,
        {"dropout": 0, "longest_steps": 9, "return_unit": 1, "warmup_updates": 0},
    ),
    # Both stages, and a head that gains favour.
    "styles": (
        groups,
        0,
        {"steps": 3, "first_stage_share": 0.6, "least_share": 0.99, "return_unit": 1},
    ),
}


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_two_learners_update_as_one_does_on_the_joined_batch(algo, tmp_path):
    make_batch, axis, settings = CASES[algo]
    # With a large epsilon, a step is in proportion to the gradient, so a wrong scale would show.
    settings |= {"algo": algo, "hidden_units": 16, "adam_epsilon": 1, "learning_rate": 0.05}
    config, alone = build_config(settings), set_up("cpu", "fp32", 1)
    one, *two = (
        ALGORITHMS[algo].learner(config, SPEC, replace(alone, parallel=parallel), 0)
        for parallel in (DataParallel(), *make_teams(tmp_path / "store"))
    )
    rng, start = np.random.default_rng(0), one.weights()
    for turn in range(4):
        for learner in (one, *two) if turn == 2 and isinstance(one, Phased) else ():
            learner.begin("controller")
        batch = {name: torch.from_numpy(array) for name, array in make_batch(rng).items()}
        halves = [{name: x.chunk(2, axis)[rank] for name, x in batch.items()} for rank in range(2)]
        metrics, priorities = one.update(batch, 0.5)
        results = together(lambda learner, half: learner.update(half, 0.5), two, halves)
        for name, value in metrics.items():
            mean = sum(own[name].item() for own, _ in results) / 2
            assert mean == pytest.approx(value.item(), 1e-3, 1e-5), name
        if priorities is not None:
            torch.testing.assert_close(torch.cat([own for _, own in results]), priorities)
    expected, first, second = (each.weights() | each.state() for each in (one, *two))
    np.testing.assert_equal(first, second)
    for name, array in expected.items():
        np.testing.assert_allclose(first[name], array, rtol=1e-3, atol=2e-6, err_msg=name)
    assert sum(np.abs(expected[name] - old).max() > 1e-4 for name, old in start.items()) > 5


def test_learners_listen_only_on_the_address_given_and_notice_a_loss():
    teams = make_teams()
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert len(listening) >= 3 and {each.laddr.ip for each in listening} == {"127.0.0.1"}
    teams.pop()
    with pytest.raises(WorkerLostError, match="lost another learner"):
        teams[0].mean(torch.ones(1))

"""Small settings and random batches for each built-in algorithm."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.config.build import build_config
from playfield.replay.spec import ObsSpec, View

OBS = ObsSpec((View("screen", (1, 36, 36)), View("variables", (3,))), 2)
SPEC = EnvSpec(OBS, 3, False, {})


def frames(rng, *sizes):
    count = np.prod(sizes)
    views = {
        "screen": rng.integers(256, size=(count, 1296)),
        "variables": rng.normal(9, 9, (count, 3)),
    }
    return OBS.pack(views).reshape(*sizes, -1)


def transitions(rng):
    batch = {name: rng.random(8, "f4") for name in ("reward", "discount", "probability")}
    obs = {name: frames(rng, 8, 2) for name in ("obs", "next_obs")}
    return batch | obs | {"action": rng.integers(3, size=8)}


def rollout(rng):
    return {
        "obs": frames(rng, 6, 8, 2),
        "action": rng.integers(3, size=(5, 8)),
        "log_prob": -1 - rng.random((5, 8), "f4"),
        "reward": 50 * rng.random((5, 8), "f4"),
        "discount": np.float32(0.9) * (rng.random((5, 8)) >= 0.2),
        "mask": rng.random((5, 8)) < np.linspace(0.2, 1, 8),  # the halves differ in size
    }


def windows(rng):
    return {
        "frames": frames(rng, 8, 6),
        "action": rng.integers(3, size=(8, 5)),
        "return_to_go": 9 * rng.random((8, 5), "f4"),
        "timestep": rng.integers(9, size=(8, 5)),
        "mask": np.arange(5) < np.sort(rng.integers(1, 6, (8, 1)), axis=0),
    }


def groups(rng):
    return {
        "obs": frames(rng, 8, 5, 2),
        "next_obs": frames(rng, 8, 5, 2),
        "action": rng.integers(3, size=(8, 5)),
        "rewards": rng.random((8, 5, 4), "f4"),
        "reach": rng.integers(1, 5, (8, 5)),
        "not_terminated": rng.random((8, 5)) < 0.8,
        "mask": np.arange(5) < np.sort(rng.integers(1, 6, (8, 1)), axis=0),
    }


def streams(rng):
    """Both phases take it: the state model's, and then the controller's."""
    batch = rollout(rng) | {"is_first": rng.random((5, 8)) < 0.2}
    foreseen = {"inputs": (20,), "hidden": (4,), "prediction": (3, 3)}
    return batch | {name: -rng.random((5, 8, *shape), "f4") for name, shape in foreseen.items()}


CASES = {
    "curiosity": (streams, 1, {"lstm_units": 4, "model_learning_rate": 0.05, "amsgrad": True}),
    "rainbow": (transitions, 0, {"noisy": False, "target_sync_updates": 2, "max_grad_norm": 0.1}),
    "a2c": (rollout, 1, {"passes": 2, "minibatch_size": None}),
    "dt-rwkv": (
        windows,
        0,
        {
            "dropout": 0,
            "longest_steps": 9,
            "return_unit": 1,
            "target_return": 5,
            "warmup_updates": 0,
        },
    ),
    # Both stages, and a head that gains favour.
    "styles": (
        groups,
        0,
        {"steps": 3, "first_stage_share": 0.6, "least_share": 0.99, "return_unit": 1},
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    """One algorithm. `axis` is that of its batches which several learners share out."""
    algo = request.param
    make_arrays, axis, settings = CASES[algo]

    def configure(**changes):
        return build_config({"algo": algo, "hidden_units": 16} | settings | changes)

    def make_batch(rng):
        return {name: torch.from_numpy(array) for name, array in make_arrays(rng).items()}

    return SimpleNamespace(
        algo=algo, spec=SPEC, axis=axis, configure=configure, make_batch=make_batch
    )

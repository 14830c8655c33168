"""Check that RLlib's BC learns from `export rllib`. It starts a Ray of its own, and takes minutes.

A scripted player names the lit half of a picture. BC must then do the same on pictures of its own.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from playfield.benchmarks.common import apart, launch, verdict
from playfield.replay.datasets.dataset import DatasetFolder, Header
from playfield.replay.datasets.episode import Episode
from playfield.replay.spec import ObsSpec, View

SIDE = 42
STACK = 4
STEPS = 20


def play(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an episode's frames (STEPS + 1, SIDE, SIDE), and the half that is lit in each."""
    halves = rng.integers(2, size=STEPS + 1)
    lit = np.arange(SIDE) // (SIDE // 2) == halves[:, None, None]
    return (rng.integers(100, size=(STEPS + 1, SIDE, SIDE)) + 150 * lit).astype(np.uint8), halves


def export(folder: Path) -> Path:
    """Write the scripted player's dataset, export it for RLlib, and return the export's path."""

    def episode(seed: int) -> Episode:
        frames, halves = play(np.random.default_rng(seed))
        return Episode(halves[:-1], np.ones(STEPS), True, lambda: [frames.reshape(STEPS + 1, -1)])

    obs = ObsSpec((View("screen", (1, SIDE, SIDE)),), STACK)
    header = Header(source="a script", env=None, protocol={}, obs=obs, num_actions=2)
    DatasetFolder.create(folder / "data", header).add_all(map(episode, range(100)))
    launch("export", "rllib", folder / "data", "--out", folder / "rllib")
    return folder / "rllib"


def accuracy_of_bc(export: str) -> float:
    """Train RLlib's BC on the export, and return its accuracy on new pictures."""
    import gymnasium as gym
    import ray
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    ray.init(num_cpus=4, include_dashboard=False)  # Ray Data waits for ever with fewer
    config: Any = BCConfig().training(lr=1e-3, train_batch_size_per_learner=64)
    config.environment(
        observation_space=gym.spaces.Box(0, 1, (SIDE, SIDE, STACK)),
        action_space=gym.spaces.Discrete(2),
    )
    config.offline_data(
        input_=export, dataset_num_iters_per_learner=30, map_batches_kwargs={"concurrency": 1}
    )
    algorithm = config.build_algo()
    algorithm.train()
    module = algorithm.learner_group._learner.module["default_policy"]
    right = []
    for seed in range(1000, 1020):
        frames, halves = play(np.random.default_rng(seed))
        stacks = torch.from_numpy(frames).unfold(0, STACK, 1) / 255
        logits = module.forward_inference({"obs": stacks})["action_dist_inputs"]
        right.append(logits.argmax(1).numpy() == halves[STACK - 1 :])
    algorithm.stop()
    ray.shutdown()
    return float(np.mean(right))


def main() -> int:
    """Run BC in a process of its own, and return 1 if its accuracy is too low."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", help=argparse.SUPPRESS)
    folder = parser.parse_args().export
    if folder:
        print(json.dumps({"accuracy": accuracy_of_bc(folder)}))
        return 0
    with tempfile.TemporaryDirectory() as temporary:
        result = apart(sys.executable, "rllib_bc", [f"--export={export(Path(temporary))}"], 300)
    return not verdict("BC's accuracy on new pictures", result["accuracy"], 0.95)


if __name__ == "__main__":
    raise SystemExit(main())

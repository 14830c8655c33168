"""Time RLlib's IMPALA on Pong, in one arrangement, by the steps that it trains on."""

import argparse
import json
import time
from typing import Any

import ray
import torch
from ray import tune
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

from .rllib_pong import make_pong

ENVS = 16


class NatureModule(TorchRLModule, ValueFunctionAPI):
    """RLlib's own CNN takes only floats, and cannot share its 512-unit layer between the heads."""

    def setup(self) -> None:
        """Build the Nature CNN and its two heads."""
        self.trunk = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )
        self.policy = nn.Linear(512, 6)
        self.value = nn.Linear(512, 1)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {Columns.ACTION_DIST_INPUTS: self.policy(self._features(batch))}

    def _forward_train(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        features = self._features(batch)
        return {Columns.ACTION_DIST_INPUTS: self.policy(features), Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        """Return the values (B,), from the `embeddings` if they are given."""
        return self.value(self._features(batch) if embeddings is None else embeddings)[:, 0]

    def _features(self, batch: dict[str, Any]) -> Any:
        return self.trunk(batch[Columns.OBS].permute(0, 3, 1, 2) / 255)


def main() -> None:
    """Train past the start-up, and print the speed as one JSON line."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("runners", 1), ("threads", 1), ("rollout", 5), ("seconds", 60)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    # Ray is told of enough cores for every arrangement to start; they share the real ones.
    ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    tune.register_env("pong", make_pong)
    algo: Any = (
        IMPALAConfig()
        .environment("pong", env_config={"floats": False}, clip_rewards=True)
        .env_runners(
            num_env_runners=args.runners,
            num_envs_per_env_runner=ENVS // args.runners,
            rollout_fragment_length=args.rollout,
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=ENVS * args.rollout)
        .rl_module(rl_module_spec=RLModuleSpec(NatureModule))
        .reporting(min_time_s_per_iteration=2)
    ).build_algo()
    torch.set_num_threads(args.threads)

    # Its learner thread drops what it cannot keep up with, so trained steps are counted.
    learner = algo.learner_group._learner
    trained = 0
    compute_losses = learner.compute_losses

    def counted(*, fwd_out: Any, batch: Any) -> Any:
        nonlocal trained
        trained += int(batch["default_policy"][Columns.LOSS_MASK].sum())
        return compute_losses(fwd_out=fwd_out, batch=batch)

    learner.compute_losses = counted
    while trained < 2_000:
        algo.train()
    before = trained
    started = time.perf_counter()
    while time.perf_counter() - started < args.seconds:
        algo.train()
    speed = (trained - before) / (time.perf_counter() - started)
    algo.stop()
    print(json.dumps({"steps_per_second": speed}))


if __name__ == "__main__":
    main()

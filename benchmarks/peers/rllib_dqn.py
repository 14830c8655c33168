"""Time RLlib's DQN with Rainbow's options, in one arrangement, and print one JSON line."""

import argparse
import json
import time
from typing import Any

import ray
import torch
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from .rllib_pong import make_pong

BATCH_SIZE = 32
REPLAY_RATIO = 8
WARMUP_STEPS = 1_000
CAPACITY = 50_000
NATURE_CNN: Any = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]


class ModuleForBytes(DefaultDQNTorchRLModule):
    """RLlib's CNN takes only floats. Converting here lets it store and move a quarter as much."""

    def setup(self) -> None:
        """Build the layers, with a hook that scales the bytes to floats."""
        super().setup()  # type: ignore[no-untyped-call]
        encoder: Any = self.encoder
        encoder.register_forward_pre_hook(lambda _, args: ({"obs": args[0]["obs"] / 255},))


def build(args: argparse.Namespace) -> Any:
    """Build the algorithm in the arrangement that the flags give."""
    tune.register_env("pong", make_pong)
    steps_per_round = args.envs * args.fragment
    # RLlib derives its updates per round from this count, which includes its idle local runner.
    assumed_steps = steps_per_round * (args.runners + 1)
    config = (
        DQNConfig()
        .environment("pong", env_config={"floats": args.floats}, clip_rewards=True)
        .framework(
            torch_compile_learner=args.compile, torch_compile_learner_dynamo_backend="inductor"
        )
        .env_runners(
            num_env_runners=args.runners,
            num_envs_per_env_runner=args.envs,
            rollout_fragment_length=args.fragment,
        )
        .learners(num_learners=args.learners)
        .training(
            train_batch_size_per_learner=BATCH_SIZE,
            training_intensity=REPLAY_RATIO * steps_per_round / assumed_steps,
            num_steps_sampled_before_learning_starts=WARMUP_STEPS,
            replay_buffer_config={
                "type": "PrioritizedEpisodeReplayBuffer",
                "capacity": CAPACITY,
                "alpha": 0.5,
                "beta": 0.4,
            },
            double_q=True,
            dueling=True,
            noisy=False,
            n_step=3,
            num_atoms=51,
            v_min=-10.0,
            v_max=10.0,
            lr=6.25e-5,
            grad_clip=None,
            target_network_update_freq=8_000,
        )
        .rl_module(
            rl_module_spec=RLModuleSpec(DefaultDQNTorchRLModule if args.floats else ModuleForBytes),
            model_config=DefaultModelConfig(
                conv_filters=NATURE_CNN,
                conv_activation="relu",
                head_fcnet_hiddens=[512],
                head_fcnet_activation="relu",
            ),
        )
        .reporting(min_sample_timesteps_per_iteration=256)
    )
    return config.build_algo()


def main() -> None:
    """Train past the warm-up, and print the speed and the replay ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (
        ("runners", 0),
        ("learners", 0),
        ("envs", 16),
        ("fragment", 4),
        ("threads", 2),
        ("seconds", 60),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--floats", action="store_true")
    args = parser.parse_args()
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    algo = build(args)
    torch.set_num_threads(args.threads)

    # The ratio is counted, not assumed.
    update = algo.learner_group.update
    updates = 0

    def counted_update(*args: Any, **kwargs: Any) -> Any:
        nonlocal updates
        updates += 1
        return update(*args, **kwargs)

    algo.learner_group.update = counted_update

    def train() -> int:
        return int(algo.train()["env_runners"]["num_env_steps_sampled_lifetime"])

    steps = first_step = train()
    while updates < 20:
        steps = first_step = train()
    first_update = updates
    started = time.perf_counter()
    while time.perf_counter() - started < args.seconds:
        steps = train()
    result = {
        "steps_per_second": (steps - first_step) / (time.perf_counter() - started),
        "ratio": (updates - first_update) * BATCH_SIZE / (steps - first_step),
    }
    if not args.learners:
        module = algo.learner_group._learner.module["default_policy"]
        result["parameters"] = sum(
            weight.numel() for name, weight in module.named_parameters() if "target" not in name
        )
    algo.stop()  # left to the interpreter's exit, stopping a remote learner hangs
    print(json.dumps(result))


if __name__ == "__main__":
    main()

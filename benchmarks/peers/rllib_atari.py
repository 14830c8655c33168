"""Train with the settings of one of RLlib's tuned Atari examples, and print when it began.

They are `atari_ppo`, `pong_impala` and `pong_appo`, of which Ray's wheel has none.
"""

import json
import time
from typing import Any

import ray
import torch
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

from .sticky import make_game, parser

CONVOLUTIONS: Any = [(16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)]
EXAMPLES: dict[str, tuple[Any, dict[str, Any]]] = {
    "ppo": (
        PPOConfig,
        {
            "train_batch_size_per_learner": 4000,
            "minibatch_size": 128,
            "num_epochs": 10,
            "lr": 1.5e-4,
            "lambda_": 0.95,
            "kl_coeff": 0.5,
            "clip_param": 0.1,
            "vf_clip_param": 10.0,
            "entropy_coeff": 0.01,
            "grad_clip": 100.0,
            "grad_clip_by": "global_norm",
        },
    ),
    "impala": (
        IMPALAConfig,
        {
            "train_batch_size_per_learner": 500,
            "lr": 0.007,
            "vf_loss_coeff": 0.5,
            "entropy_coeff": 0.008,
            "grad_clip": 40.0,
            "grad_clip_by": "global_norm",
            "broadcast_interval": 5,
        },
    ),
    "appo": (
        APPOConfig,
        {
            "train_batch_size_per_learner": 500,
            "lr": 5e-4,
            "vf_loss_coeff": 1.0,
            "entropy_coeff": [[0, 0.01], [3_000_000, 0.0]],
            "target_network_update_freq": 2,
            "broadcast_interval": 5,
            "circular_buffer_num_batches": 4,
            "circular_buffer_iterations_per_batch": 2,
        },
    ),
}


def make_env(options: dict[str, str]) -> Any:
    """Return the game under RLlib's own wrappers. Its connectors stack the frames."""
    return wrap_atari_for_new_api_stack(make_game(options["game"], options["log"]), dim=64)


def main() -> None:
    """Train until the time is up."""
    flags = parser(__doc__)
    flags.add_argument("--example", choices=EXAMPLES, required=True)
    for name, default in (("runners", 1), ("envs", 5), ("threads", 1)):
        flags.add_argument(f"--{name}", type=int, default=default)
    args = flags.parse_args()
    # Ray is told of enough cores for every arrangement to start; they share the real ones.
    ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    tune.register_env("sticky", make_env)
    kind, training = EXAMPLES[args.example]
    model = DefaultModelConfig(
        conv_filters=CONVOLUTIONS,
        conv_activation="relu",
        head_fcnet_hiddens=[256],
        vf_share_layers=True,
    )
    algo = (
        kind()
        .environment("sticky", env_config={"game": args.game, "log": args.log}, clip_rewards=True)
        .env_runners(
            num_env_runners=args.runners,
            num_envs_per_env_runner=args.envs,
            env_to_module_connector=lambda *_, **__: FrameStackingEnvToModule(num_frames=4),
        )
        .learners(num_learners=0)
        .training(learner_connector=lambda *_, **__: FrameStackingLearner(num_frames=4), **training)
        .rl_module(model_config=model)
        .debugging(seed=args.seed)
    ).build_algo()
    torch.set_num_threads(args.threads)
    began = time.time()
    while time.time() < began + args.seconds:
        algo.train()
    algo.stop()
    print(json.dumps({"began": began}))


if __name__ == "__main__":
    main()

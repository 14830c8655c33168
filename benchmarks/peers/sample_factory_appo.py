"""Time Sample Factory's APPO, in one arrangement, by the steps that it trains on."""

import argparse
import json
import tempfile
import time
from contextlib import chdir
from typing import Any

import gymnasium as gym
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.train import make_runner
from sf_examples.atari import train_atari
from sf_examples.vizdoom import train_vizdoom

ENVS = 16
SETTLE_SECONDS = 5
# ALE does not register its games with a Gymnasium this old. The workers import this module too.
RULES = {"frameskip": 1, "repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
gym.register("PongNoFrameskip-v4", "ale_py.env:AtariEnv", kwargs={"game": "pong", **RULES})


class Timer(AlgoObserver):  # type: ignore[misc]
    """The timer notes the steps after each update, and ends the run when it has enough."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self.marks: list[tuple[float, int]] = []

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        """Note the time and the steps so far."""
        self.marks.append((time.perf_counter(), runner.env_steps[0]))
        if self.marks[-1][0] - self.marks[0][0] > SETTLE_SECONDS + self._seconds:
            runner.cfg.train_for_env_steps = 0

    def speed(self) -> float:
        """Return the steps per second, after the run has settled."""
        start = self.marks[0][0] + SETTLE_SECONDS
        first, *_, last = (m for m in self.marks if start <= m[0] <= start + self._seconds)
        return (last[1] - first[1]) / (last[0] - first[0])


def configure(args: argparse.Namespace, folder: str) -> Any:
    """Return Sample Factory's config for the arrangement that the flags give."""
    settings = {
        "train_dir": folder,
        "device": "cpu",
        "serial_mode": args.serial,
        "async_rl": not args.serial,
        "num_workers": args.workers,
        "num_envs_per_worker": ENVS // args.workers,
        "worker_num_splits": args.splits,
        "set_workers_cpu_affinity": False,
        "rollout": args.rollout,
        "batch_size": ENVS * args.rollout,
        "num_batches_per_epoch": 1,
        "num_epochs": 1,
        "encoder_conv_architecture": "convnet_atari",
        "encoder_conv_mlp_layers": 512,
        "nonlinearity": "relu",
        "use_rnn": False,
        "recurrence": 1,
        "summaries_use_frameskip": False,
        # Work that our side does not do.
        "normalize_input": False,
        "decorrelate_experience_max_seconds": 0,
        "decorrelate_envs_on_one_worker": False,
        "experiment_summaries_interval": 1_000,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    if args.doom:
        train_vizdoom.register_vizdoom_components()
        screen = "--res_w=84", "--res_h=84", "--wide_aspect_ratio=False"
        return train_vizdoom.parse_vizdoom_cfg(
            ["--env=doom_defend_the_center_flat_actions", *screen, *flags]
        )
    train_atari.register_atari_components()
    return train_atari.parse_atari_args(["--env=atari_pong", *flags])


def main() -> None:
    """Train, and print the speed as one JSON line."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("workers", 2), ("splits", 1), ("rollout", 8), ("seconds", 60)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--serial", action="store_true")
    parser.add_argument("--doom", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # ViZDoom writes where it runs
        _, runner = make_runner(configure(args, folder))
        timer = Timer(args.seconds)
        runner.register_observer(timer)
        runner.init()
        runner.run()
    print(json.dumps({"steps_per_second": timer.speed()}))


if __name__ == "__main__":
    main()

"""A2C's steps per second, beside Stable-Baselines3's A2C, RLlib's IMPALA and the bare emulator.

All play 16 games of Pong with the Nature CNN and one shared 512-unit layer, and take one gradient
step on each rollout of the 16. Each peer runs in its fastest arrangement. About 12 minutes on two
cores.
"""

import argparse
import os
import sys
import time
from contextlib import closing
from statistics import median

import numpy as np

from actors.config import EnvConfig
from actors.envs import make_envs
from benchmarks.common import machine, peer, steady_progress, verdict

ENVS, ROLLOUT_STEPS, PARAMETERS = 16, 8, 1_687_719
SB3 = ("--threads 2", "--threads 1", "--threads 2 --subprocesses")
IMPALA = ("--runners 1", "--runners 2")


def time_peer(module: str, arrangement: str, seconds: int) -> float:
    result = peer(module, f"{arrangement} --rollout {ROLLOUT_STEPS}", seconds)
    if result.get("parameters", PARAMETERS) != PARAMETERS:
        sys.exit(f"{module} has {result['parameters']:,} parameters, and we have {PARAMETERS:,}")
    print(f"{module} {arrangement}: {result['steps_per_second']:.0f} steps/s", flush=True)
    return result["steps_per_second"]


def playfield(precision: str, seconds: int) -> float:
    steps, updates, elapsed = steady_progress(
        *(
            "--algo=a2c",
            "--preset=plain",
            "--tower=nature",
            "--hidden-units=512",
            "--no-layer-norm",
        ),
        *("--no-center-inputs", f"--precision={precision}", f"--rollout-steps={ROLLOUT_STEPS}"),
        *("--actors=1", f"--envs-per-actor={ENVS}", "--emulator-threads=2", "--max-lag-updates=11"),
        seconds=seconds,
    )
    # Steps count only as far as they were trained on.
    speed = min(steps, updates * ENVS * ROLLOUT_STEPS) / elapsed
    print(f"Playfield {precision}: {speed:.0f} steps/s", flush=True)
    return speed


def emulator(threads: int, seconds: float = 4) -> float:
    rng, steps = np.random.default_rng(0), 0
    with closing(make_envs(EnvConfig.model_validate({}), range(ENVS), threads)) as envs:
        envs.step(np.zeros(ENVS, np.int64))
        started = time.perf_counter()
        while time.perf_counter() - started < seconds:
            envs.step(rng.integers(envs.spec.num_actions, size=ENVS))
            steps += ENVS
        return steps / (time.perf_counter() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="of each timing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(machine())
    fastest = max(SB3, key=lambda arrangement: time_peer("sb3_a2c", arrangement, 10))
    rounds = [
        (
            time_peer("sb3_a2c", fastest, args.seconds),
            playfield("auto", args.seconds),
            playfield("fp32", args.seconds),
        )
        for _ in range(args.rounds)
    ]
    sb3, ours, fp32 = map(median, zip(*rounds, strict=True))
    impala = max(time_peer("rllib_impala", each, args.seconds) for each in IMPALA)
    print(
        f"Stable-Baselines3 {sb3:.0f}, IMPALA {impala:.0f}, Playfield {ours:.0f}, in fp32 "
        f"{fp32:.0f} ({fp32 / sb3:.1f}x); the emulator alone {emulator(1):.0f} on one core and "
        f"{emulator(os.cpu_count() or 1):.0f} on all"
    )
    return not verdict("Playfield over Stable-Baselines3", ours / sb3, 2.5)


if __name__ == "__main__":
    sys.exit(main())

"""Time A2C beside Stable-Baselines3's A2C, RLlib's IMPALA and the bare emulator.

All play 16 envs of Pong with the Nature CNN and one shared 512-unit layer, and take one gradient
step on each rollout of the 16. Each peer runs in its fastest arrangement. About 7 minutes on two
cores.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from statistics import median

import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import compile_graphs, machine, peer, steady_progress, verdict
from playfield.benchmarks.tables import against, publish, timing_parser

ENVS = 16
ROLLOUT_STEPS = 8
PARAMETERS = 1_687_719
SB3 = ("--threads 2", "--threads 1", "--threads 2 --subprocesses")
IMPALA = ("--runners 1", "--runners 2")
PONG = ("--actors=1", f"--envs-per-actor={ENVS}", "--emulator-threads=2")
RECIPE = (
    *("--algo=a2c", "--preset=plain", f"--rollout-steps={ROLLOUT_STEPS}", "--max-lag-updates=11"),
    *("--tower=nature", "--hidden-units=512", "--no-layer-norm", "--no-center-inputs"),
)
COMPILING_STEPS = 4000
TARGET = 3


def time_peer(module: str, arrangement: str, seconds: int, venv: str = "peers") -> float:
    """Return a peer's steps per second, or exit if its network is not the size of ours."""
    result = peer(module, f"{arrangement} --rollout {ROLLOUT_STEPS}", seconds, venv)
    if result.get("parameters", PARAMETERS) != PARAMETERS:
        sys.exit(f"{module} has {result['parameters']:,} parameters, and we have {PARAMETERS:,}")
    print(f"{module} {arrangement}: {result['steps_per_second']:.0f} steps/s", flush=True)
    return result["steps_per_second"]


def playfield(env_flags: Sequence[str], seconds: int) -> float:
    """Return our steps per second, with these flags for the env and the actors."""
    steps, updates, elapsed = steady_progress(*RECIPE, *env_flags, seconds=seconds)
    # Steps count only as far as they were trained on.
    speed = min(steps, updates * ENVS * ROLLOUT_STEPS) / elapsed
    print(f"Playfield: {speed:.0f} steps/s", flush=True)
    return speed


def emulator(threads: int, seconds: float = 4) -> float:
    """Return the steps per second of the envs alone, under random actions."""
    rng = np.random.default_rng(0)
    steps = 0
    with closing(make_envs(EnvConfig.model_validate({}), range(ENVS), threads)) as envs:
        envs.step(np.zeros(ENVS, np.int64))
        started = time.perf_counter()
        while time.perf_counter() - started < seconds:
            envs.step(rng.integers(envs.spec.num_actions, size=ENVS))
            steps += ENVS
        return steps / (time.perf_counter() - started)


def main() -> int:
    """Print the table of speeds, and return 1 if the target is missed."""
    args = timing_parser(__doc__, 20).parse_args()
    print(machine())
    fastest = max(SB3, key=lambda arrangement: time_peer("sb3_a2c", arrangement, 10))
    compile_graphs(*RECIPE, *PONG, steps=COMPILING_STEPS)
    turns = [
        (time_peer("sb3_a2c", fastest, args.seconds), playfield(PONG, args.seconds))
        for _ in range(args.rounds)
    ]
    sb3, ours = map(median, zip(*turns, strict=True))
    impala = max(time_peer("rllib_impala", each, args.seconds) for each in IMPALA)
    met = verdict("Playfield over Stable-Baselines3", ours / sb3, TARGET)
    alone = f"{emulator(1):,.0f} and {emulator(os.cpu_count() or 1):,.0f}"
    rows = [
        ("", "Steps/s", "Over Stable-Baselines3"),
        (f"Stable-Baselines3's A2C, with `{fastest}`", f"{sb3:,.0f}", ""),
        ("RLlib's IMPALA, in steps trained on; one turn", f"{impala:,.0f}", f"{impala / sb3:.2f}×"),
        ("Playfield", f"**{ours:,.0f}**", against(f"{ours / sb3:.2f}×", f"{TARGET}×", met)),
        ("The emulator alone, on one core and on all", alone, ""),
    ]
    publish("a2c-speed", rows, args)
    return not met


if __name__ == "__main__":
    sys.exit(main())

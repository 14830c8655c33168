"""Measure how fast the host feeds Rainbow's `cluster` preset to a learner that does nothing.

A turn runs the learner's worker on a full replay of real frames. The shard is in the same process,
so its sampling and its priority updates count too, as does the pickling of its replies.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import ALLOCATOR, ROOT, machine, verdict
from playfield.benchmarks.tables import add_against, against, publish, timing_parser
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.presets import PRESETS

TARGET = 2
ENVS = 16
STEPS = 512  # of each env


def play(env: str, file: Path) -> dict[str, Any]:
    """Save frames of random play, and return what a turn must know about them."""
    rng = np.random.default_rng(0)
    config = EnvConfig.model_validate({"env": env})
    with closing(make_envs(config, range(ENVS), os.cpu_count() or 1)) as envs:
        actions = rng.integers(envs.spec.num_actions, size=(STEPS, ENVS))
        np.save(file, np.stack([envs.step(action).frame for action in actions], axis=1))
    obs = envs.spec.obs
    return {"frames": str(file), "shape": obs.views[0].shape, "stack": obs.stack}


def turn(root: Path, job: dict[str, Any]) -> list[float]:
    """Return a checkout's samples a second on all cores, and in each second of CPU time."""
    script = Path(__file__).with_name("feed_turn.py")
    command = [sys.executable, "-P", str(script), json.dumps(job | {"root": str(root)})]
    printed = subprocess.check_output(command, env=os.environ | ALLOCATOR)
    return list(json.loads(printed))


def main() -> int:
    """Print the table of speeds, and return 1 if the target is missed."""
    parser = timing_parser(__doc__, 2)
    add_against(parser)
    parser.add_argument("--env", default="ALE/Pong-v5", help="an Atari game")
    parser.add_argument("--preset", default="cluster", choices=PRESETS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(machine())
    job = RainbowConfig.model_construct(**PRESETS[args.preset]).model_dump(mode="json")
    job |= {"device": args.device, "seconds": args.seconds}
    roots = [ROOT, *filter(None, [args.against])]
    with tempfile.TemporaryDirectory() as folder:
        job |= play(args.env, Path(folder, "frames.npy"))
        rounds = [[turn(root, job) for root in roots] for _ in range(args.rounds)]
    speeds = [list(map(median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    rows = [[f"Samples to `{args.device}`", "In a second", "In a second of CPU time"]]
    for name, own in zip(("This checkout", "The other"), speeds, strict=False):
        rows.append([name, *(f"{speed:,.0f}" for speed in own)])
    met = True
    if args.against:
        ratio, for_one_core = (ours / theirs for ours, theirs in zip(*speeds, strict=True))
        met = verdict("Times the other checkout's samples a second", ratio, TARGET)
        rows.append(["Ratio", against(f"{ratio:.2f}×", f"{TARGET}×", met), f"{for_one_core:.2f}×"])
    publish("feed", rows, args)
    return not met


if __name__ == "__main__":
    sys.exit(main())

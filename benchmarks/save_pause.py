"""Measure for how long training pauses while a run on Ray saves a million frames of Doom.

A turn starts Rainbow's default command, fills its replay with frames of random play, and saves
once. The pause is the longest time in which neither steps nor updates arrived. Writing also takes
processor time from the training, so the table gives the time of all the updates that were lost too.
It needs 7 GB of memory and as much disk, and about a minute for each checkout.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import ROOT, machine, new_folder, verdict
from playfield.benchmarks.tables import add_against, against, publish, timing_parser
from playfield.replay.frames import compress

TARGET = 0.1  # of the other checkout's pause
ENVS = 4
STEPS = 1024  # of each env


def play(env: str) -> list[list[bytes]]:
    """Return each env's compressed frames of random play."""
    rng = np.random.default_rng(0)
    with closing(make_envs(EnvConfig.model_validate({"env": env}), range(ENVS))) as envs:
        actions = rng.integers(envs.spec.num_actions, size=(STEPS, ENVS))
        frames = np.stack([envs.step(action).frame for action in actions], axis=1)
    return [compress(own) for own in frames]


def turn(root: Path, job: dict[str, Any], folder: Path) -> list[float]:
    """Return the seconds of a checkout's pause, of the training that it lost, and of its save."""
    script = Path(__file__).with_name("save_pause_turn.py")
    with tempfile.TemporaryDirectory(dir=folder) as out:
        own = json.dumps(job | {"root": str(root), "out": out})
        printed = subprocess.check_output([sys.executable, "-P", str(script), own], text=True)
    seen = json.loads(printed.splitlines()[-1])
    times, updates = np.array(seen["calls"]).T
    last_before = np.searchsorted(times, seen["began"]) - 1
    first_after = np.searchsorted(times, seen["ended"])
    speed = (updates[last_before] - updates[0]) / (times[last_before] - times[0])
    span = times[first_after] - times[last_before]
    lost = span - (updates[first_after] - updates[last_before]) / speed
    arrivals = np.union1d(times, seen["collected"])
    pause = np.diff(arrivals[arrivals >= times[last_before]]).max()
    return [pause, lost, seen["ended"] - seen["began"]]


def main() -> int:
    """Print the table of times, and return 1 if the target is missed."""
    parser = timing_parser(__doc__, 6)
    parser.set_defaults(rounds=1)
    add_against(parser)
    parser.add_argument("--env", default="doom/defend_the_center")
    parser.add_argument("--frames", type=int, default=1_000_000)
    args = parser.parse_args()
    print(machine())
    blocks = play(args.env)
    size = sum(len(block) for own in blocks for block in own) / (ENVS * STEPS) * args.frames
    roots = [ROOT, *filter(None, [args.against])]
    benchmarks = new_folder("save").parent  # on the disk that runs are saved to
    benchmarks.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=benchmarks.resolve()) as name:
        file = Path(name, "blocks.pickle")
        file.write_bytes(pickle.dumps(blocks))
        job = {"env": args.env, "frames": args.frames, "seconds": args.seconds}
        job |= {"blocks": str(file), "steps": STEPS}
        rounds = [[turn(root, job, Path(name)) for root in roots] for _ in range(args.rounds)]
    seconds = [list(map(median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    title = f"Seconds to save {args.frames:,} frames, {size / 1e9:.1f} GB"
    rows = [[title, "Longest pause", "Training lost", "Until it is on disk"]]
    for checkout, own in zip(("This checkout", "The other"), seconds, strict=False):
        rows.append([checkout, *(f"{each:.1f}" for each in own)])
    met = True
    if args.against:
        pause, *others = (ours / theirs for ours, theirs in zip(*seconds, strict=True))
        met = verdict("Share of the other checkout's pause", pause, TARGET, at_most=True)
        shares = (f"{each:.2f}" for each in others)
        rows.append(["Ratio", against(f"{pause:.2f}", f"{TARGET}", met), *shares])
    publish("save-pause", rows, args, "One turn" if args.rounds == 1 else "")
    return not met


if __name__ == "__main__":
    sys.exit(main())

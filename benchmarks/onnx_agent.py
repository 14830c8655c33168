"""Compare a run's exported agent with `playfield.load` on frames of its own play, and time both.

With no random draws, they must pick the same action on every frame. With them, each has its own
generator, so that count is only shown.
"""

import argparse
import runpy
import sys
import tempfile
import time
from contextlib import closing, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

import playfield
from playfield.actors.export.check import open_session
from playfield.actors.export.draws import Draws
from playfield.benchmarks.common import ROOT, machine, verdict

Player = runpy.run_path(str(ROOT / "docs" / "examples" / "onnx_player.py"))["Player"]


class Comparison(NamedTuple):
    """This is how a file and its agent did on the same frames."""

    same_actions: int
    largest_gap: float  # between any of their outputs, such as Q-values
    agent_ms: float  # the median time of one action
    onnx_ms: float


def _as_batch(obs: Any) -> Any:
    return {name: view[None] for name, view in obs.items()} if isinstance(obs, dict) else obs[None]


def compare(run: str, file: Path, greedy: bool, frames: int) -> Comparison:
    """Let the loaded agent play, and show each of its frames to the file too."""
    agent = playfield.load(run)
    player = Player(open_session(str(playfield.export_onnx(run, file, greedy=greedy))))
    same_actions, largest_gap = 0, 0.0
    agent_seconds, onnx_seconds = [], []
    with closing(agent.make_env()) as env, Draws(greedy).in_use() if greedy else nullcontext():
        obs, _ = env.reset(seed=0)
        reward = 0.0
        for _ in range(frames):
            expected = agent.outputs(obs, reward)
            began = time.perf_counter()
            action = agent.act(obs, reward)
            between = time.perf_counter()
            outputs = player.step(_as_batch(obs), reward)
            onnx_seconds.append(time.perf_counter() - between)
            agent_seconds.append(between - began)

            same_actions += int(outputs["action"][0] == action)
            gaps = [np.abs(outputs[name][0] - value).max() for name, value in expected.items()]
            largest_gap = max([largest_gap, *gaps])
            obs, paid, terminated, truncated, _ = env.step(action)
            reward = float(paid)
            if terminated or truncated:
                obs, _ = env.reset()
                agent.reset()
                player.reset()
    times = (1e3 * median(seconds) for seconds in (agent_seconds, onnx_seconds))
    return Comparison(same_actions, largest_gap, *times)


def main() -> int:
    """Print both comparisons, and return 1 if the agents differ where they draw nothing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run's folder, such as that of Rainbow on Pong")
    parser.add_argument("--frames", type=int, default=1_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "agent.onnx")
        greedy, drawing = (compare(args.run, file, each, args.frames) for each in (True, False))
        megabytes = file.stat().st_size / 1e6
    print(f"One thread on {machine()}; the file has {megabytes:.1f} MB")
    print(
        f"One action: {drawing.onnx_ms:.3f} ms under ONNX Runtime, "
        f"and {drawing.agent_ms:.3f} ms in agent.act"
    )
    print(f"Largest difference in any output: {greedy.largest_gap:.1e}")
    print(f"Same actions, each with its own draws: {drawing.same_actions:,} of {args.frames:,}")
    return int(not verdict("Same actions, with no draws", greedy.same_actions, args.frames))


if __name__ == "__main__":
    sys.exit(main())

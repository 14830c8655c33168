"""These parts train through the command line and Ray, as a user would."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.benchmarks.common import ROOT
from playfield.benchmarks.gpu_parts.bench import Bench
from playfield.learners.rainbow.presets import PRESETS

PONG_ID = "PongNoFrameskip-v4"
PONG = f"--env={PONG_ID}"
FRAMES_PER_STEP = 4
RAINBOW_FRAMES = "Rainbow `cluster`, frames a second"
SECONDS = 35  # of training in a timed run
SETTLING_SECONDS = 12  # after the first update, while graphs are built and more actors start
_FALLBACKS = "runs eagerly", "is using plain PyTorch", "cannot infer on the GPU"


def _short(bench: Bench) -> list[str]:
    """Return the flags of a small run whose actors infer on the device, and which is evaluated."""
    workers = "--actors=2", "--envs-per-actor=4", "--learner-threads=1"
    evaluation = "--eval-episodes=1", "--no-video", "--max-episode-steps=100"
    return [*workers, f"--actor-device={bench.device}", *evaluation]


def _launch(bench: Bench, *words: str, checkout: Path = ROOT) -> None:
    """Run a command, with its output in the log."""
    command = [sys.executable, str(checkout / "launch.py"), *words]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        line = ""
        for line in process.stdout or ():
            print(f"[{bench.part}] {line}", end="")
            if any(sign in line for sign in _FALLBACKS):
                bench.fail(line.strip())
    if process.returncode:
        raise RuntimeError(line)


def _train(bench: Bench, run: str, *flags: str, checkout: Path = ROOT) -> list[dict[str, Any]]:
    """Train, and return the lines of metrics, which also go into the results."""
    place = f"--out={run}", f"--device={bench.device}", "--address=local"
    _launch(bench, *flags, *place, checkout=checkout)
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        bench.append("runs.jsonl", {"run": run} | row)
    return rows


def _summary(run: str) -> dict[str, Any]:
    return dict(json.loads(Path(run, "summary.json").read_text()))


def _check_trained(bench: Bench, run: str, updates: int) -> None:
    summary = _summary(run)
    bench.check(f"{run}, updates short of {updates}", max(0, updates - summary["updates"]), 0)
    restarts = sum(count for name, count in summary.items() if name.endswith("_restarts"))
    bench.check(f"{run}, workers lost", restarts, 0)


def resume(bench: Bench) -> None:
    """Train Rainbow in fp16, resume it with its replay, and evaluate it on the CPU."""
    flags = "--algo=rainbow", PONG, "--precision=fp16", "--warmup-steps=500", "--steps=1500"
    _train(bench, "rainbow", *flags, *_short(bench))
    _check_trained(bench, "rainbow", 40)
    _launch(
        bench, "resume", "rainbow", "--steps=3000", f"--device={bench.device}", "--address=local"
    )
    _check_trained(bench, "rainbow", 100)
    _launch(bench, "eval", "rainbow", "--episodes=1")


def offline(bench: Bench) -> None:
    """Record a dataset with A2C, and train each algorithm that reads one."""
    _train(bench, "a2c", "--algo=a2c", PONG, "--steps=2000", "--record=data", *_short(bench))
    _check_trained(bench, "a2c", 4)
    for algo in ("dt-rwkv", "styles"):
        with bench.attempt(algo):
            flags = "--dataset=data", "--steps=40", "--learner-threads=1", "--eval-episodes=1"
            _train(bench, algo, f"--algo={algo}", *flags, "--no-video")
            _check_trained(bench, algo, 40)


def rounds(bench: Bench) -> None:
    """Take Curiosity twice through its phases."""
    env = f"--env={__package__}.dot:Dot-v0", "--frame-size=36", "--doom-variables=none"
    phases = "--collect-episodes=20", "--model-updates=20", "--controller-steps=2000"
    _train(bench, "curiosity", "--algo=curiosity", *env, *phases, "--steps=6000", *_short(bench))
    _check_trained(bench, "curiosity", 50)


def _frames_per_second(
    bench: Bench, algo: str, checkout: Path = ROOT, preset: str = "cluster"
) -> float:
    """Train a preset on Pong, and return its steady speed."""
    seconds = SECONDS if bench.on_gpu else 10
    flags = [f"--algo={algo}", f"--preset={preset}", PONG, f"--minutes={seconds / 60}"]
    flags += ["--eval-episodes=0", "--log-every-seconds=0.5"]
    if algo == "rainbow" and not bench.on_gpu:
        flags += ["--warmup-steps=500", "--batch-size=32", "--publish-every-updates=4"]
    rows = _train(bench, algo, *flags, checkout=checkout)
    learning = [row for row in rows if row["updates"] and row["seconds"] < seconds]
    if not learning:
        raise RuntimeError(f"no update was made in {seconds} s")
    steady = [row for row in learning if row["seconds"] > learning[0]["seconds"] + SETTLING_SECONDS]
    first, *_, last = steady if len(steady) > 2 else learning
    elapsed = last["seconds"] - first["seconds"]
    updates = (last["updates"] - first["updates"]) / elapsed
    actors = max(row.get("actors", 0) for row in learning)
    waited = np.mean([row["data_wait"] for row in steady or learning if "data_wait" in row])
    replays = np.mean(
        [row.get("captured_updates", 0) for row in steady or learning if "loss" in row]
    )
    bench.note(
        f"Over {elapsed:.0f} s: {actors:.0f} actor(s), {updates:,.0f} updates a second, "
        f"{replays:.0%} of them replays; "
        f"{waited:.0%} of the learner's calls spent on data"
    )
    return float(FRAMES_PER_STEP * (last["env_steps"] - first["env_steps"]) / elapsed)


def rainbow_speed(bench: Bench) -> None:
    """Time Rainbow's `cluster` preset."""
    bench.target(RAINBOW_FRAMES, _frames_per_second(bench, "rainbow"), 100_000)


def btr_speed(bench: Bench) -> None:
    """Time Rainbow's `btr` preset."""
    frames = _frames_per_second(bench, "rainbow", preset="btr")
    bench.target("Rainbow `btr`, frames a second", frames, 37_000)


def btr_score(bench: Bench) -> None:
    """Train `btr` for 10M frames, or for as long as the part's limit allows."""
    flags = ["--algo=rainbow", "--preset=btr", "--env=ALE/NameThisGame-v5", "--no-video"]
    flags += ["--steps=2500000", "--minutes=7", "--eval-every-steps=0"]
    flags += ["--epsilon-decay-fraction=0.2"]  # the preset's would end within the warm-up
    if not bench.on_gpu:
        flags += ["--steps=600", "--warmup-steps=500", "--batch-size=32", *_short(bench)]
    _train(bench, "btr", *flags)
    summary = _summary("btr")
    bench.note(
        f"NameThisGame: {summary['evaluation']['mean']:,.0f} after "
        f"{FRAMES_PER_STEP * summary['env_steps']:,} frames in {summary['seconds']:.0f} s"
    )


def baseline(bench: Bench) -> None:
    """Time the same run in the other checkout."""
    assert bench.baseline
    theirs = _frames_per_second(bench, "rainbow", Path(bench.baseline))
    bench.note(f"The other checkout makes {theirs:,.0f} frames a second")
    if ours := bench.recorded(RAINBOW_FRAMES):
        bench.target("Speed over the other checkout", ours / theirs, 3)


def _emulate(barrier: Any, is_ours: bool) -> float:
    """Return the frames a second of one core that only steps 16 envs, at random."""
    envs: Any
    if is_ours:
        envs = make_envs(EnvConfig.model_validate({"env": PONG_ID}), range(16))
    else:
        envs = AtariVectorEnv("pong", 16, num_threads=1, stack_num=1, frameskip=FRAMES_PER_STEP)
        envs.reset(seed=0)
    rng = np.random.default_rng(0)
    envs.step(rng.integers(6, size=16))
    barrier.wait()
    started = time.perf_counter()
    steps = 0
    while (elapsed := time.perf_counter() - started) < 2:
        envs.step(rng.integers(6, size=16))
        steps += 16
    return FRAMES_PER_STEP * steps / elapsed


def a2c_speed(bench: Bench) -> None:
    """Time A2C's `cluster` preset beside the bare emulator on every core. That is stepped by ALE's
    vector env or by Playfield's, whichever is faster."""
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Manager() as manager, multiprocessing.Pool(cores) as pool:
        barrier = manager.Barrier(cores)
        bare = max(
            sum(pool.starmap(_emulate, [(barrier, is_ours)] * cores, chunksize=1))
            for is_ours in (False, True)
        )
    frames = _frames_per_second(bench, "a2c")
    what = f"A2C `cluster` makes {frames:,.0f} frames a second; share of the emulator's {bare:,.0f}"
    bench.target(what, frames / bare, 0.8)


def pong(bench: Bench) -> None:
    """Run the default command, and score its last checkpoint. It may take up to twice its target,
    so that a miss says by how much."""
    steps = PRESETS["quick"]["steps"] if bench.on_gpu else 6000
    budget = f"--steps={steps}", "--minutes=1", f"--eval-episodes={10 if bench.on_gpu else 1}"
    _train(bench, "pong", "--algo=rainbow", PONG, *budget, "--no-video", "--log-every-seconds=2")
    summary = _summary("pong")
    what = f"Seconds to train on {summary['env_steps']:,} steps"
    bench.target(what, summary["seconds"], 30, at_most=True)
    bench.target("Mean score", summary["evaluation"]["mean"], 18)

"""Time each feature on a small input, and on one ten times as large.

A command runs in a new process, and trains or records on Ray unless it says `--inline`. A Python
call runs inline in this process, after the imports. The rate is that of the large input's extra
work, so it leaves out the fixed cost. Names pick features by their start, as in `import export`.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import playfield
from playfield.benchmarks import feature_inputs as sizes
from playfield.benchmarks.common import launch, machine
from playfield.benchmarks.feature_inputs import EPISODE_STEPS, GAME, SCENARIO, Inputs
from playfield.benchmarks.tables import add_write_docs, publish

SCALES = 1, 10


class Job(NamedTuple):
    """A job is one timing's work, with its inputs ready."""

    command: list[object] | None  # the command line's arguments
    call: Callable[[], object] | None = None


class Feature(NamedTuple):
    """A feature's `job` is given the inputs, the amount of work, and an unused path."""

    name: str
    job: Callable[[Inputs, int, Path], Job]
    amount: int = 0  # of work on the small input; 0 if the feature has no input
    unit: str = ""


def _flags(settings: dict[str, Any]) -> list[object]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def _train(settings_for: Callable[[Inputs, int], dict[str, Any]]) -> Callable[..., Job]:
    def job(inputs: Inputs, steps: int, out: Path) -> Job:
        settings = settings_for(inputs, steps)
        settings |= {"steps": steps, "out": out, "eval_episodes": 0}
        return Job(_flags(settings), partial(playfield.train, inline=True, **settings))

    return job


def _curiosity(inputs: Inputs, steps: int) -> dict[str, Any]:
    """One round is scaled to the budget, so that each of its three phases is in it."""
    shares = {"collect_episodes": 2, "model_updates": 3, "controller_steps": 400}
    settings = {name: share * inputs.scale for name, share in shares.items()}
    return settings | {"algo": "curiosity", "env": SCENARIO, "max_episode_steps": 25}


def _resume(inputs: Inputs, steps: int, out: Path) -> Job:
    """The run goes on for a few steps, so the work is to restore and to save its replay."""
    shutil.copytree(inputs.filled_run, out)
    command = ["resume", out, f"--steps={steps + 128}", "--no-inline", "--trust"]
    return Job(command, partial(playfield.resume, out, steps=steps + 128, trust=True))


def _evaluate(inputs: Inputs, steps: int, out: Path) -> Job:
    episodes = steps // EPISODE_STEPS
    call = partial(playfield.evaluate, inputs.run, episodes=episodes)
    return Job(["eval", inputs.run, f"--episodes={episodes}"], call)


def _film(inputs: Inputs, steps: int, out: Path) -> Job:
    settings: dict[str, Any] = {"episodes": 1, "video": out.with_suffix(".mp4")}
    run = inputs.filmed_run
    return Job(["eval", run, *_flags(settings)], partial(playfield.evaluate, run, **settings))


def _record(inputs: Inputs, steps: int, out: Path) -> Job:
    settings: dict[str, Any] = {"episodes": steps // EPISODE_STEPS, "out": out}
    call = partial(playfield.record, inputs.run, inline=True, **settings)
    return Job(["record", inputs.run, *_flags(settings)], call)


def _act(run: Path, steps: int) -> None:
    agent = playfield.load(run)
    with closing(agent.make_env()) as env:
        is_over = True
        for _ in range(steps):
            if is_over:
                agent.reset()
                obs, _ = env.reset()
            obs, _, terminated, truncated, _ = env.step(agent.act(obs))
            is_over = terminated or truncated


def _read_episodes(path: Path) -> int:
    return sum(len(episode.observations) for episode in playfield.Dataset(path))


def _read_batches(path: Path) -> int:
    return sum(len(batch["obs"]) for batch in playfield.Dataset(path).batches(32, window=10))


def _grid(inputs: Inputs, runs: int, out: Path) -> Job:
    settings = {"algo": "a2c", "env": "Acrobot-v1", "steps": 512, "eval_episodes": 0, "out": out}
    return Job([*_flags(settings), "--inline", "--learner-threads=1", "--seed", *range(runs)])


def _import(name: str, source: str, amount: int, unit: str, *flags: str) -> Feature:
    def job(inputs: Inputs, amount: int, out: Path) -> Job:
        return Job(["import", name, getattr(inputs, source), "--out", out, *flags])

    return Feature(f"import {name}", job, amount, unit)


def _export(name: str) -> Feature:
    def job(inputs: Inputs, amount: int, out: Path) -> Job:
        return Job(["export", name, inputs.dataset, "--out", out])

    return Feature(f"export {name}", job, *_DATASET)


def _export_onnx(name: str, run_of: Callable[[Inputs], Path]) -> Feature:
    def job(inputs: Inputs, amount: int, out: Path) -> Job:
        run, file = run_of(inputs), out.with_suffix(".onnx")
        return Job(
            ["export", "onnx", run, "--out", file], partial(playfield.export_onnx, run, file)
        )

    return Feature(f"export onnx {name}", job)


_DATASET = sizes.DATASET_STEPS, "steps"
_ONLINE = {"env": GAME, "warmup_steps": 500}
FEATURES = [
    Feature("help", lambda *_: Job(["--algo=rainbow", "--help"])),
    Feature("print-config", lambda *_: Job(["--algo=a2c", f"--env={GAME}", "--print-config"])),
    Feature("doctor", lambda *_: Job(["doctor"])),
    Feature("train rainbow", _train(lambda *_: _ONLINE | {"algo": "rainbow"}), 1_000, "steps"),
    Feature("train a2c", _train(lambda *_: {"algo": "a2c", "env": GAME}), 800, "steps"),
    Feature(
        "train dt-rwkv",
        _train(lambda inputs, _: {"algo": "dt-rwkv", "dataset": str(inputs.dataset)}),
        6,
        "updates",
    ),
    Feature(
        "train finetune",
        _train(lambda inputs, _: {"algo": "dt-rwkv", "finetune": str(inputs.dt_run)}),
        400,
        "steps",
    ),
    Feature(
        "train styles",
        _train(lambda inputs, _: {"algo": "styles", "dataset": str(inputs.dataset)}),
        6,
        "updates",
    ),
    Feature("train curiosity", _train(_curiosity), 400, "steps"),
    Feature("resume", _resume, sizes.REPLAY_STEPS, "saved steps"),
    Feature("grid", _grid, 1, "runs"),
    Feature("eval", _evaluate, 4 * EPISODE_STEPS, "steps"),
    Feature("video", _film, sizes.VIDEO_STEPS, "steps"),
    Feature("record", _record, 4 * EPISODE_STEPS, "steps"),
    Feature("load and act", lambda i, n, _: Job(None, partial(_act, i.run, n)), 400, "steps"),
    Feature(
        "Dataset episodes", lambda i, *_: Job(None, partial(_read_episodes, i.dataset)), *_DATASET
    ),
    Feature(
        "Dataset batches", lambda i, *_: Job(None, partial(_read_batches, i.dataset)), *_DATASET
    ),
    Feature("inspect", lambda inputs, *_: Job(["inspect", inputs.dataset]), *_DATASET),
    _export("minari"),
    _export("rllib"),
    _export_onnx("rainbow", lambda inputs: inputs.run),
    _export_onnx("dt-rwkv", lambda inputs: inputs.dt_run),
    _import("minari", "minari", *_DATASET),
    _import("dqn-replay", "dqn_replay", *_DATASET),
    _import("atari-head", "atari_head", sizes.LOG_ROWS, "rows"),
    _import("grand-challenge", "grand_challenge", sizes.LOG_ROWS, "rows"),
    _import("doom-hdf5", "doom_hdf5", sizes.DOOM_STEPS, "steps", f"--env={SCENARIO}"),
    Feature(
        "report",
        lambda inputs, _, out: Job(["report", inputs.runs, "--out", out.with_suffix(".html")]),
        sizes.RUNS,
        "runs",
    ),
]


def cpu_time() -> float:
    """Return the CPU time of this process, and of those that it started and that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def measure(feature: Feature, inputs: Inputs, way: str, clock: Callable[[], float]) -> float | None:
    """Return the seconds that a feature takes in this `way`, or None if it has no such way."""
    with tempfile.TemporaryDirectory() as folder:
        job = feature.job(inputs, feature.amount * inputs.scale, Path(folder, "out-v0"))
        work = job.call if way == "Python" else job.command and partial(launch, *job.command)
        if not work:
            return None
        began = clock()
        work()
        return clock() - began


def cells(feature: Feature, seconds: list[float]) -> list[str]:
    """Return a row's amount of work, its two times, and its rate."""
    if not feature.amount:
        return ["", f"{seconds[0]:.2f}", "", ""]
    small, large = seconds
    extra = feature.amount * (SCALES[1] - SCALES[0])
    rate = extra / (large - small) if large > 1.1 * small else None
    shown = "too fast to tell" if rate is None else f"{rate:,.{int(rate < 10)}f}"
    return [f"{feature.amount:,} {feature.unit}", f"{small:.2f}", f"{large:.2f}", shown]


def main() -> int:
    """Print each row as it comes, and then the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(each.name for each in FEATURES))
    parser.add_argument("--only", choices=["command", "Python"], help="one way of using them")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    add_write_docs(parser)
    args = parser.parse_args()
    for name in args.names:
        if not any(each.name.startswith(name) for each in FEATURES):
            parser.error(f"no feature's name starts with {name!r}")
    chosen = [each for each in FEATURES if each.name.startswith(tuple(args.names or [""]))]
    clock = cpu_time if args.cpu_time else time.monotonic
    print(machine(), flush=True)
    rows = [["Feature", "Way", "Small input", "Seconds", "With 10×", "Units a second"]]
    with tempfile.TemporaryDirectory() as folder:
        all_inputs = [Inputs(Path(folder), scale) for scale in SCALES]
        _act(all_inputs[0].run, 1)  # which imports what the Python calls need
        for feature in chosen:
            for way in [args.only] if args.only else ["command", "Python"]:
                scaled = all_inputs if feature.amount else all_inputs[:1]
                times = [measure(feature, inputs, way, clock) for inputs in scaled]
                if seconds := [each for each in times if each is not None]:
                    rows.append([feature.name, way, *cells(feature, seconds)])
                    print(" | ".join(rows[-1]), flush=True)
    publish("features", rows, args, f"Single turns in {'CPU' if args.cpu_time else 'wall'} time")
    return 0


if __name__ == "__main__":
    sys.exit(main())

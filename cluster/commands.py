"""The commands behind launch.py. Each checks its input before it starts anything slow."""

import json
import math
import shlex
from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from actors.envs import probe
from actors.evaluation import Evaluator
from actors.interfaces import EnvSpec
from actors.window import Window
from cluster.backend import Resources
from cluster.connection import open_backend
from cluster.monitor import Terminal
from cluster.origins import (
    check_dataset,
    default_preset,
    resolve,
    source_of,
    teacher_of,
    with_dataset,
)
from cluster.placement import make_plan
from cluster.run_folder import RunFolder
from cluster.training import Training
from learners.algorithm import Demonstrator
from learners.config import RunConfig
from learners.offline import OfflineConfig
from learners.registry import ALGORITHMS
from learners.settings import build_config, completed, read_file
from replay.dataset import Dataset
from replay.errors import InputError
from replay.files import check_output_file, write_atomically
from replay.stores import check_place

MAX_EPISODES = 100_000


def check_games(episodes: int, seed: int) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes = {episodes}: should be from 1 to {MAX_EPISODES:,}")
    if seed < 0:
        raise InputError(f"seed = {seed}: should not be negative")


def _check_fit(config: RunConfig, spec: EnvSpec, frame_bytes: float, machine: Resources) -> None:
    make_plan(config, ALGORITHMS[config.algo].needs(config, spec), frame_bytes, [machine])


def train(settings: Mapping[str, Any], out: str | None) -> int:
    config = resolve(settings)
    run = RunFolder.new(config, out)
    run.check_unused()
    if config.record:
        folder, run_folder = Path(config.record).resolve(), Path(run.place).resolve()
        if folder.is_relative_to(run_folder) or run_folder.is_relative_to(folder):
            raise InputError(f"record = {config.record}: should be apart from the run folder")
        check_place(config.record, "choose another --record")
    if not isinstance(config, OfflineConfig) or config.dataset:
        return _start(settings, config, run)

    dataset, algorithm = run.path.resolve() / "dataset", ALGORITHMS[config.algo]
    if isinstance(algorithm, Demonstrator):
        teacher_of(config, probe(config)[0])  # a mistake is named before the wait
        algorithm.demonstrate(config, dataset, Terminal())
    elif code := _train_source(config, source_of(config, settings, dataset), run):
        return code
    settings = with_dataset(config, settings, dataset)
    try:
        with run.lock():
            return _start(settings, resolve(settings), run, locked=True)
    except InputError as error:
        again = f"--dataset {shlex.quote(str(dataset))} and another --out"
        raise InputError(f"{error}; the games are kept, for {again}") from error


def _train_source(config: RunConfig, source: Mapping[str, Any], run: RunFolder) -> int:
    Terminal().print(
        f"No --dataset was given, so {source['algo']} first plays {config.env}, and {config.algo} "
        f"then learns from its games, in {source['record']}"
    )
    if code := train(source, str(run.path / "source")):
        again = f"--dataset {shlex.quote(source['record'])} and another --out"
        Terminal().print(f"Then, or now, {config.algo} can learn from its games with {again}")
    elif not Dataset(Path(source["record"])).parts():
        raise InputError(
            f"{source['algo']} finished no game; give more --source-steps or --minutes, and "
            "another --out"
        )
    return code


def _start(
    settings: Mapping[str, Any], config: RunConfig, run: RunFolder, locked: bool = False
) -> int:
    spec, frame_bytes = probe(config)
    check_dataset(config, spec)
    teacher, terminal = teacher_of(config, spec), Terminal()
    with open_backend(config, terminal, partial(_check_fit, config, spec, frame_bytes)) as backend:
        if (preset := default_preset(config, backend)) != "quick":
            config = resolve(settings, preset)
        return Training(config, spec, frame_bytes, backend, run, terminal, teacher).run(locked)


def resume(path: str, name: str, changes: Mapping[str, Any]) -> int:
    """A budget in `changes` replaces the run's, and counts from the run's very start."""
    run = RunFolder.to_resume(path)
    if not run.config_file.exists():
        raise InputError(f"{path} is not a run folder: it has no config.yaml")
    with run.lock():
        # A run that was killed before its first save starts over.
        checkpoint = run.checkpoint(name) if run.checkpoint_names() or name != "latest" else None
        settings = dict(checkpoint.manifest.config if checkpoint else read_file(run.config_file))
        for group in (
            {"steps": None, "minutes": None},
            {"inline": False, "address": None, "nodes": None},
        ):
            if group.keys() & changes.keys():
                settings |= group
        if changes.get("inline"):  # which runs one learner
            settings["learners"] = 1
        config = changed(settings, changes)
        if settings.get("teacher") and not config.model_dump()["teacher"]:
            raise InputError(f"{path} has fitted no values of its own, so it needs a teacher")
        if checkpoint:
            checkpoint.verify()
            done = checkpoint.manifest.counters
            steps, minutes = config.steps or math.inf, config.minutes or math.inf
            # An unfinished run may still owe updates or its evaluation, whatever its budget.
            if run.finished() and (config.position(done) >= steps or done.seconds >= 60 * minutes):
                raise InputError(
                    f"{path} has used its budget ({config.position(done):,} {config.unit} in "
                    f"{done.seconds / 60:.1f} minutes); give a larger total --steps or --minutes"
                )
        spec, frame_bytes = probe(config)
        check_dataset(config, spec)
        teacher, terminal = teacher_of(config, spec), Terminal()
        with open_backend(
            config, terminal, partial(_check_fit, config, spec, frame_bytes)
        ) as backend:
            training = Training(config, spec, frame_bytes, backend, run, terminal, teacher)
            return training.run(True, checkpoint)


def changed(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> RunConfig:
    """A run's settings with a command's flags, some of which only other algorithms have."""
    saved = completed(saved)
    for name in changes.keys() - saved.keys():
        raise InputError(f"--{name.replace('_', '-')} is not a setting of {saved['algo']}")
    config = build_config({**saved, **changes})
    # What `auto` means for these was settled when the run began.
    unset = [name for name in config.play_settings if getattr(config, name) is None]
    return config.model_copy(update={name: saved[name] for name in unset if name in config.fitted})


def evaluate(
    path: str,
    name: str,
    episodes: int,
    seed: int,
    as_json: bool,
    video: Path | None,
    watch: bool,
    changes: Mapping[str, Any],
) -> int:
    check_games(episodes, seed)
    check_output_file("video", video, ".mp4", "an .mp4")
    checkpoint = RunFolder.to_read(path).checkpoint(name)
    config = changed(checkpoint.manifest.config, changes)
    play = config.model_dump(include=set(config.play_settings))
    evaluator = Evaluator(config, partial(ALGORITHMS[config.algo].policy, config), threads=1)
    env_steps = checkpoint.manifest.counters.env_steps
    with closing(Window(config.env)) if watch else nullcontext() as window, closing(evaluator):
        evaluator.start(checkpoint.read("weights"), episodes, seed, video is not None, window)
        if not as_json:
            agent = f"{checkpoint.path}, {config.play_summary()}" if play else checkpoint.path
            print(f"Playing {config.games(episodes)} with {agent}", flush=True)
        result = evaluator.advance(math.inf)
    assert result is not None
    origin = {"checkpoint": checkpoint.path.name, "env_steps": env_steps, "seed": seed} | play
    print(json.dumps(result.as_json() | origin) if as_json else result)
    if video:
        if result.video is None:
            raise InputError(f"no video: {result.video_problem}")
        write_atomically(video, result.video)
    return 0

"""`eval`: a run's agent plays whole games in this process."""

import json
import math
import sys
from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from playfield.actors.envs.make import probe
from playfield.actors.evaluation import Evaluator
from playfield.actors.settings import Mark
from playfield.actors.video.window import Window
from playfield.cluster.cli.terminal import Terminal
from playfield.cluster.run.saved import open_run, remarks_on_upgrade
from playfield.learners.core.factories import make_runner
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import check_output_file, write_atomically

MAX_EPISODES = 100_000


def check_games(episodes: int, seed: int) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes = {episodes}: should be from 1 to {MAX_EPISODES:,}")
    if seed < 0:
        raise InputError(f"seed = {seed}: should not be negative")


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
    checkpoint, config = open_run(path, name, changes)
    terminal = Terminal(sys.stderr if as_json else sys.stdout)
    for remark in remarks_on_upgrade(checkpoint, config, probe(config)[0]):
        terminal.print(remark)
    play = config.model_dump(include=set(config.marked(Mark.PLAY)))
    evaluator = Evaluator(config, partial(make_runner, config), threads=1)
    env_steps = checkpoint.manifest.counters.env_steps
    with closing(Window(config.env)) if watch else nullcontext() as window, closing(evaluator):
        evaluator.start(checkpoint.read("weights"), episodes, seed, video is not None, window)
        if not as_json:
            agent = f"{checkpoint.path}, {config.play_summary()}" if play else checkpoint.path
            terminal.print(f"Playing {config.games(episodes)} with {agent}")
        with checkpoint.loading():
            result = evaluator.advance(math.inf)
    assert result is not None
    origin = {"checkpoint": checkpoint.path.name, "env_steps": env_steps, "seed": seed} | play
    print(json.dumps(result.as_json() | origin) if as_json else result)
    if video:
        if result.video is None:
            raise InputError(f"no video: {result.video_problem}")
        write_atomically(video, result.video)
    return 0

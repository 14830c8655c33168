"""A run's agent plays whole episodes in this process, for `eval`."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from typing_extensions import override

from playfield.actors.envs.make import probe
from playfield.actors.evaluation import Evaluation, Evaluator
from playfield.actors.settings import Mark
from playfield.actors.video.window import Window
from playfield.cluster.backends.host_process import keeping_torch_state
from playfield.cluster.run.saved import open_run, remarks_on_saved
from playfield.cluster.terminal import Terminal
from playfield.learners.core.factories import make_runner
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import check_output_file, write_atomically

MAX_EPISODES = 100_000


@dataclass(frozen=True)
class RunEvaluation(Evaluation):
    """These are a saved run's scores, with the checkpoint and the settings that gave them."""

    origin: dict[str, Any] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # what a user should know about that checkpoint

    @override
    def as_json(self) -> dict[str, Any]:
        return super().as_json() | self.origin


def check_episodes(episodes: int, seed: int) -> None:
    """Refuse a number of episodes, or a seed for them, that cannot be played."""
    if not (isinstance(episodes, Integral) and 1 <= episodes <= MAX_EPISODES):
        raise InputError(f"episodes = {episodes!r}: should be from 1 to {MAX_EPISODES:,}")
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed = {seed!r}: should be a whole number, and not negative")


def evaluate_run(
    place: str,
    name: str,
    episodes: int,
    seed: int,
    video: Path | None,
    watch: bool,
    changes: Mapping[str, Any],
    terminal: Terminal,
) -> RunEvaluation:
    """Score a checkpoint, with these `changes` to how it plays."""
    check_episodes(episodes, seed)
    check_output_file("video", video, ".mp4", "an .mp4")
    checkpoint, config = open_run(place, name, changes)
    remarks = tuple(remarks_on_saved(checkpoint, config, probe(config)[0]))
    terminal.print(*remarks)
    play = config.model_dump(include=set(config.marked(Mark.PLAY)))
    with ExitStack() as stack:
        window = stack.enter_context(closing(Window(config.env))) if watch else None
        stack.enter_context(keeping_torch_state())
        evaluator = stack.enter_context(closing(Evaluator(config, partial(make_runner, config), 1)))
        evaluator.start(checkpoint.read("weights"), episodes, seed, video is not None, window)
        agent = f"{checkpoint.path}, {config.play_summary()}" if play else checkpoint.path
        terminal.print(f"Playing {config.describe_evaluation(episodes)} with {agent}")
        with checkpoint.loading():
            result = evaluator.advance(math.inf)
    assert result is not None
    terminal.print(str(result))
    if video:
        if result.video is None:
            raise InputError(f"no video: {result.video_problem}; the score was {result}")
        write_atomically(video, result.video)
    env_steps = checkpoint.manifest.counters.env_steps
    origin = {"checkpoint": checkpoint.path.name, "env_steps": env_steps, "seed": seed}
    return RunEvaluation(**vars(result), origin=origin | play, remarks=remarks)

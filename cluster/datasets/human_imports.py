"""`import atari-head` and `import grand-challenge`: people's play, a row for each frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import gymnasium as gym

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.vector import game_of
from playfield.actors.envs.make import probe
from playfield.actors.recording import header_of
from playfield.cluster.backends.backend import this_machine
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import validated
from playfield.replay.common.errors import InputError
from playfield.replay.common.prefetch import prefetch
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.formats import atari_head, grand_challenge
from playfield.replay.datasets.formats.archives import unpacked
from playfield.replay.datasets.formats.human_play import Converter, Skipped

Log = atari_head.Trial | grand_challenge.Trajectory
_MOST_THREADS = 8  # decoding leaves Python's lock free


def import_atari_head(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    """Fill `folder` with a dataset of one game's trials."""
    asked = _asked_game(settings)
    with _opened(source, folder, atari_head.wanted, terminal) as found:
        game, trials, skipped, knows_chains = atari_head.find(source, found, _envs(), asked)
        _convert("Atari-HEAD", game, trials, skipped, folder, settings, terminal)
    if not knows_chains:
        terminal.print(
            "With no meta_data.csv, a trial may be held out apart from one that it resumes"
        )


def import_grand_challenge(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    """Fill `folder` with a dataset of one game's trajectories."""
    asked = _asked_game(settings)
    with _opened(source, folder, grand_challenge.entries_of(source, asked), terminal) as found:
        game, trajectories, skipped = grand_challenge.find(source, found, asked)
        _convert("Atari Grand Challenge", game, trajectories, skipped, folder, settings, terminal)


@contextmanager
def _opened(
    source: Path, scratch: Path, wanted: Callable[[PurePosixPath], bool], terminal: Terminal
) -> Iterator[Path]:
    """Yield the source as a folder, with a progress bar while an archive is unpacked."""
    with ExitStack() as stack:
        with terminal.bar("files of the archive", None) as advance:

            def counted(entry: PurePosixPath) -> bool:
                advance(1)
                return wanted(entry)

            found = stack.enter_context(unpacked(source, scratch, counted))
        yield found


def _envs() -> dict[str, str]:
    """Return for each game the id that plays as the people did: with no sticky actions."""
    ids = (name for name in gym.registry if name.endswith("NoFrameskip-v4"))
    return {game: name for name in ids if (game := game_of(name))}


def _asked_game(settings: Mapping[str, Any]) -> str | None:
    """Check the settings, and return the game that `--env` names, if it is given."""
    config = validated(EnvConfig, settings)
    if "env" not in settings:
        return None
    game = game_of(config.env)
    if not game:
        raise InputError(f"env = {config.env}: should be an Atari id, such as {_envs()['qbert']}")
    return game


def _convert(
    source: str,
    game: str,
    logs: Sequence[Log],
    skipped: Skipped,
    folder: Path,
    settings: Mapping[str, Any],
    terminal: Terminal,
) -> None:
    """Write the logs' episodes to a new dataset, and print all that was skipped."""
    config = validated(EnvConfig, {"env": _envs().get(game), "all_actions": True, **settings})
    spec, _ = probe(config)
    if "wrappers" in spec.protocol or not all(view.is_bytes for view in spec.obs.views):
        raise InputError(
            f"{config.env} has wrappers or shows no screen, so it is not what people saw"
        )
    converter = Converter(spec.obs, spec.protocol["frame_skip"])

    def episodes(advance: Callable[[int], None]) -> Iterator[Episode]:
        threads = int(min(this_machine().cpus, _MOST_THREADS))
        results = prefetch(logs, lambda log: log.read(converter, folder), threads, threads)
        for log_episodes, log_skipped in results:
            skipped.update(log_skipped)
            yield from log_episodes
            advance(1)

    with terminal.bar("logs", len(logs)) as advance:
        DatasetFolder.create(folder, header_of(config, spec, source)).add_all(episodes(advance))
    counts = ", ".join(f"{count:,} {what}" for what, count in skipped.items() if count)
    terminal.print(f"Read {len(logs):,} log(s) of {game}, and skipped {counts or 'nothing'}")

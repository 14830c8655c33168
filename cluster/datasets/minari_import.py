"""The `import minari` command."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from playfield.actors.config import MAX_ACTIONS
from playfield.cluster.terminal import Terminal
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import counted


def import_minari(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    """Fill `folder` with a Minari dataset's episodes, as the env that matches it shows them."""
    from playfield.cluster.datasets.minari_matching import Match, match_env
    from playfield.replay.datasets.formats.minari import pack_export
    from playfield.replay.datasets.formats.minari_source import Source

    reader = Source(source)
    env = settings.get("env")
    if int(reader.actions.n) > MAX_ACTIONS:
        raise InputError(f"{source} has more than {MAX_ACTIONS:,} actions")
    if header := reader.exported_header:
        if env:
            raise InputError(f"{source} is an export of Playfield's, which needs no --env")
        match = Match(header, partial(pack_export, header.obs), reader.actions)
    else:
        match = match_env(reader, env)
    with terminal.bar("steps", reader.dataset.total_steps) as advance:
        episodes = reader.episodes(match.pack, match.actions, match.header.last_frames)
        DatasetFolder.create(folder, match.header).add_all(counted(episodes, advance))
    if reader.has_jpeg:
        terminal.print(
            "The source's images are JPEG, which is lossy, so they differ a little from play's"
        )
    if match.why_no_env:
        terminal.print(f"The dataset names no env, since {match.why_no_env}")

"""A folder of episodes: a header, and Parquet parts that any number of writers add at once."""

import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, field_validator

from playfield.replay.common.errors import InputError, PlayfieldError
from playfield.replay.common.files import whole_file, write_atomically
from playfield.replay.common.prefetch import prefetch
from playfield.replay.common.text import first_problem
from playfield.replay.datasets.episode import Episode
from playfield.replay.spec import ObsSpec

if TYPE_CHECKING:
    from playfield.replay.datasets.parts import Contents, Entry

FORMAT_VERSION = 2
HEADER = "dataset.json"
_PART_STEPS = 50_000  # an import's short episodes are gathered into parts of about this many
_LEAST_COUNTED_STEPS = 50  # for an episode, which bounds the footer of a part of tiny ones
_VERIFYING_THREADS = 8


class _Versioned(BaseModel):
    """The version is read first, since a newer format may change all else."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1)


class Header(_Versioned):
    """The header, `dataset.json`, holds what is true of every episode in a dataset."""

    source: str  # who played
    env: dict[str, Any] | None  # the settings that rebuild it, if they are known
    protocol: dict[str, Any]  # all that must match for two scores to be comparable
    obs: ObsSpec
    num_actions: int = Field(ge=1)
    clipped_rewards: bool = False
    last_frames: bool = True  # whether the frame after each episode's last step was kept
    recorded_by: str | None = None  # the place of the run that may add to it
    layout: list[str] | None = None  # with no `env`, the source's spaces, in the order of a frame

    @field_validator("obs")
    @classmethod
    def _check_obs(cls, obs: ObsSpec) -> ObsSpec:
        obs.check()
        return obs


def parse_header(text: str, file: Path) -> Header:
    """Read a header's JSON. Errors name the `file` that it came from."""
    try:
        version = _Versioned.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise InputError(f"{file} has format {version}; it needs a newer Playfield")
        return Header.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"{file} is broken: {first_problem(error)}") from error


class EpisodeRef(NamedTuple):
    """This refers to an episode by its place and its entry, without reading it."""

    number: int  # in the dataset, from 0
    path: Path
    entry: "Entry"


@dataclass(frozen=True)
class Selection:
    """A selection says which episodes a run uses. Its fields are settings of the same names."""

    first_episodes: int | None = None
    hold_out_every: int = 0
    top_episodes: int | None = None
    top_percent: float = 100
    needs_returns: bool = False  # which an unfinished episode does not have

    def best_of(self, episodes: list[EpisodeRef]) -> set[int]:
        """Return the numbers of the episodes whose scores are high enough to be used."""
        if self.needs_returns or self.top_episodes or self.top_percent < 100:
            episodes = [each for each in episodes if not each.entry.unfinished]
        count = math.ceil(round(len(episodes) * self.top_percent / 100, 6))
        ranked = sorted(episodes, key=lambda each: -each.entry.score)
        in_top_percent = ranked[: max(count, 1)]
        return {each.number for each in in_top_percent[: self.top_episodes]}


def new_part_name() -> str:
    """Return a name that sorts by time, and that no other writer can choose."""
    return f"episodes/{time.time_ns():020}-{uuid.uuid4().hex[:12]}.parquet"


class DatasetFolder:
    """This is a dataset's folder, whose parts it writes, lists, checks and reads.

    Imports of `parts` wait until they are needed, so that only recording needs pyarrow.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = (path / HEADER).read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"{path} is not a dataset: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{path / HEADER} is not UTF-8 text; save it as that") from error
        self.header = parse_header(text, path / HEADER)

    @classmethod
    def create(cls, path: Path, header: Header) -> "DatasetFolder":
        """Make a dataset with no episodes yet, and return it."""
        try:
            (path / "episodes").mkdir(parents=True)  # of two that start together, one fails here
        except FileExistsError as error:
            raise InputError(f"{path} is already in use") from error
        write_atomically(path / HEADER, header.model_dump_json(indent=1).encode())
        return cls(path)

    def add(self, episodes: Iterable[Episode]) -> None:
        """Write one part."""
        from playfield.replay.datasets.parts import write_part

        path = self.path / new_part_name()
        try:
            with whole_file(path) as file:
                write_part(file, episodes, self.header.obs.frame_bytes)
        except OSError as error:
            raise PlayfieldError(f"cannot write {path}: {error}") from error

    def add_all(self, episodes: Iterable[Episode]) -> None:
        """Write as many parts as it takes. Each episode is written before the next is taken."""

        remaining = iter(episodes)

        def part(first: Episode) -> Iterator[Episode]:
            steps = 0
            for episode in chain([first], remaining):
                yield episode
                steps += max(len(episode.actions), _LEAST_COUNTED_STEPS)
                if steps >= _PART_STEPS:
                    return

        for first in remaining:
            self.add(part(first))

    def parts(self) -> list[Path]:
        """Return the parts, oldest first. Hidden files are unfinished, or a file manager's."""
        return sorted((self.path / "episodes").glob("[!.]*.parquet"))

    def index(self) -> "dict[Path, list[Entry]]":
        """Return the entries of each part, reading only the footers."""
        from playfield.replay.datasets.parts import read_footer

        return {path: read_footer(path).entries for path in self.parts()}

    def listed(self) -> list[EpisodeRef]:
        """Return every episode's number, part and entry, oldest first."""
        found = [(path, entry) for path, entries in self.index().items() for entry in entries]
        return [EpisodeRef(number, path, entry) for number, (path, entry) in enumerate(found)]

    def verify(self) -> None:
        """Read every byte, and raise an InputError that names the first part that has changed
        since it was written, or that the header does not describe."""
        from playfield.replay.datasets.verification import verify_part

        header = self.header
        scores_are_returns = header.env is not None and "score" not in header.protocol

        def check(part: Path) -> None:
            contents = verify_part(part, scores_are_returns)
            if problem := self._disagreement(contents):
                raise InputError(f"{self.path / HEADER} does not match {part}, which has {problem}")

        threads = min(os.cpu_count() or 1, _VERIFYING_THREADS)
        for _ in prefetch(self.parts(), check, threads, threads):
            pass

    def _disagreement(self, contents: "Contents") -> str | None:
        """Return what a part has that the header rules out, if anything."""
        header = self.header
        if others := contents.frame_sizes - {header.obs.frame_bytes}:
            return f"frames of {min(others):,} bytes, and not {header.obs.frame_bytes:,}"
        if contents.highest_action >= header.num_actions:
            return f"an action beyond the header's {header.num_actions}"
        if header.last_frames and not contents.last_frames:
            return "episodes with no last frame"
        return None

    def split(self, selection: Selection) -> "tuple[list[EpisodeRef], list[EpisodeRef]]":
        """Return the episodes to train on, and those held out.

        Each stays on its side when the dataset grows.
        """
        episodes = self.listed()
        if not episodes:
            raise InputError(f"{self.path} has no episode")
        if first := selection.first_episodes:
            if len(episodes) < first:
                raise InputError(
                    f"first_episodes = {first:,}, but {self.path} has {len(episodes):,}"
                )
            episodes = episodes[:first]
        best = selection.best_of(episodes)
        if not best:
            raise InputError(f"{self.path} has no finished episode, so no return is known")

        every = selection.hold_out_every
        turns: dict[str | int, int] = {}  # of each family, in the order in which they appear
        training = []
        held_out = []
        for episode in episodes:
            family = episode.entry.family or episode.number
            turn = turns.setdefault(family, len(turns))
            if episode.number not in best:
                continue
            if every > 0 and turn % every == 1:
                held_out.append(episode)
            else:
                training.append(episode)
        if not training:
            raise InputError(f"the top {len(best)} episode(s) are all held out; take more")
        return training, held_out

    def episode(self, listed: EpisodeRef) -> Episode:
        """Read one episode, whose frames are read when they are asked for."""
        (episode,) = self.episodes({listed.path: [listed.entry]})
        if not 0 <= episode.actions.min() <= episode.actions.max() < self.header.num_actions:
            count = self.header.num_actions
            raise InputError(f"{listed.path} has an action beyond the header's {count}")
        return episode

    def episodes(self, index: "dict[Path, list[Entry]]") -> Iterator[Episode]:
        """Yield the episodes of `index`, which does not change while writers go on."""
        from playfield.replay.datasets.parts import read_part

        for path, entries in index.items():
            yield from read_part(path, entries, self.header.obs.frame_bytes)

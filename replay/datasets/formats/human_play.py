"""From a log with a row and a screenshot for each emulator frame to the steps that an agent has.

A step sees the brighter of two successive frames, shrunk as ALE shrinks them. Its action is the one
held longest over the frames that follow, and its reward is their sum.
"""

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import cv2
import numpy as np

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode, EpisodeBuilder
from playfield.replay.spec import ALE_LUMA, ObsSpec

ACTIONS = 18
WIDTH, HEIGHT = 160, 210
_MAX_PNG_BYTES = 1_000_000
_BGR_LUMA = np.array([ALE_LUMA[::-1]])
Skipped = Counter[str]  # how many of each kind of thing an import has left out


class Row(NamedTuple):
    """A row is what a log says about one emulator frame."""

    frame: int
    action: int | None  # taken at this frame
    reward: float
    score: float | None
    game_over: bool = False


@dataclass(frozen=True)
class Converter:
    """The converter makes steps of `frame_skip` rows, and frames of their screenshots."""

    obs: ObsSpec
    frame_skip: int
    recolor: Callable[[np.ndarray], np.ndarray] | None = None

    def episodes(
        self, name: str, family: str | None, rows: Sequence[Row], screens: Mapping[int, Path]
    ) -> tuple[list[Episode], Skipped]:
        """Return the episodes of one log, whose `rows` are in order, and what was skipped.

        An episode is cut, and counts as truncated, wherever a row or its screenshot is missing.
        """
        frames = {row.frame for row in rows}
        if len(frames) < len(rows):
            raise InputError(f"the table of {name} has a frame twice")
        skipped = Skipped()
        skipped["rows with no screenshot"] = len(frames - screens.keys())
        skipped["frames with no row"] = len(screens.keys() - frames)
        episodes = []
        for run in _runs(rows, screens):
            if any(row.action is not None for row in run):
                episodes.append(self._episode(name, run, screens))
                skipped["unknown actions"] += sum(row.action is None for row in run)
            else:
                skipped["rows of games with no action"] += len(run)
        named = []
        for number, episode in enumerate(episodes, 1):
            own_name = f"{name} #{number}" if len(episodes) > 1 else name
            named.append(replace(episode, name=own_name, family=family))
        return named, skipped

    def _episode(self, name: str, run: list[Row], screens: Mapping[int, Path]) -> Episode:
        def frame(index: int) -> np.ndarray:
            is_pooled = self.frame_skip > 1 and index > 0
            seen = [run[index - 1], run[index]] if is_pooled else [run[index]]
            return self._frame([self._screen(name, screens[row.frame]) for row in seen])

        tape = EpisodeBuilder(frame(0))
        action = 0
        for start in range(0, len(run), self.frame_skip):
            held = run[start : start + self.frame_skip]
            known = [row.action for row in held if row.action is not None]
            if known:  # or else the last step's action stays
                action = mode(known)
            # The frame after the last row was not kept, so the last row's stands in.
            after = frame(min(start + self.frame_skip, len(run) - 1))
            tape.add(action, sum(row.reward for row in held), after)
        scores = [row.score for row in run if row.score is not None]
        return tape.finish(run[-1].game_over, scores[-1] if scores else sum(tape.rewards))

    def _screen(self, name: str, path: Path) -> np.ndarray:
        """Return a screenshot as grey (H, W) or RGB (H, W, 3)."""
        try:
            data = path.read_bytes() if path.stat().st_size <= _MAX_PNG_BYTES else b""
        except OSError as error:
            raise InputError(f"cannot read {path.name} of {name}: {error.strerror}") from error
        # The size is read from the PNG's header, so that a huge image is never decoded.
        fits = data[12:24] == b"IHDR" + struct.pack(">II", WIDTH, HEIGHT)
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) if fits else None
        if image is None:
            raise InputError(f"{path.name} of {name} is not a whole PNG of {WIDTH} x {HEIGHT}")
        if self.recolor:
            image = self.recolor(image)
        if self.obs.views[0].shape[0] == 3:
            return image[..., ::-1]
        # In bytes, OpenCV would round some colours otherwise than ALE does.
        return cv2.convertScaleAbs(cv2.transform(image.astype(np.float32), _BGR_LUMA))

    def _frame(self, screens: list[np.ndarray]) -> np.ndarray:
        """Return the maximum of these screens, shrunk and packed as a frame."""
        (view,) = self.obs.views
        _, height, width = view.shape
        small = cv2.resize(np.max(screens, 0), (width, height), interpolation=cv2.INTER_AREA)
        planes = np.atleast_3d(small).transpose(2, 0, 1)
        return np.asarray(self.obs.pack({view.name: planes[None]})[0])


def _runs(rows: Sequence[Row], screens: Mapping[int, Path]) -> Iterator[list[Row]]:
    """Yield the runs of consecutive frames that have screenshots and belong to one episode."""
    run: list[Row] = []
    for row in rows:
        if run:
            has_gap = row.frame != run[-1].frame + 1
            # A log may mark game over in several rows running.
            has_restarted = run[-1].game_over and not row.game_over
            if has_gap or has_restarted:
                yield run
                run = []
        if row.frame in screens:
            run.append(row)
    if run:
        yield run


def screens_in(folder: Path) -> dict[int, Path]:
    """Return the screenshots under a folder, by the number that ends each name."""
    screens = {}
    for path in folder.rglob("*"):
        if match := re.fullmatch(r"(?:\w*_)?(\d+)\.png", path.name, re.I):
            screens[int(match[1])] = path
    return screens


def choose_game(source: Path, found: set[str], asked: str | None) -> str:
    """Return the game to import, of those that a source names."""
    if asked and found and asked not in found:
        raise InputError(f"{source} holds {', '.join(sorted(found))}, and not {asked}")
    if not asked and len(found) != 1:
        games = f"holds {', '.join(sorted(found))}" if found else "does not name its game"
        raise InputError(f"{source} {games}; choose with --env")
    return asked or min(found)

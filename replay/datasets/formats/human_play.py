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
from playfield.replay.datasets.episode import Episode, Tape
from playfield.replay.spec import ObsSpec

ACTIONS, WIDTH, HEIGHT = 18, 160, 210
_MAX_PNG_BYTES = 1_000_000
_LUMA = np.array([[0.114, 0.587, 0.2989]])  # ALE's, for blue, green and red
Skipped = Counter[str]


class Row(NamedTuple):
    frame: int
    action: int | None  # taken at this frame
    reward: float
    score: float | None
    game_over: bool = False


@dataclass(frozen=True)
class Converter:
    obs: ObsSpec
    frame_skip: int
    recolor: Callable[[np.ndarray], np.ndarray] | None = None

    def episodes(
        self, name: str, family: str | None, rows: Sequence[Row], screens: Mapping[int, Path]
    ) -> tuple[list[Episode], Skipped]:
        """`rows` are in the order of their frames. A game is cut, and counts as truncated,
        wherever a row or its screenshot is missing."""
        skipped = Skipped({"rows with no screenshot": sum(r.frame not in screens for r in rows)})
        frames, episodes = {row.frame for row in rows}, []
        if len(frames) < len(rows):
            raise InputError(f"the table of {name} has a frame twice")
        skipped["frames with no row"] = len(screens.keys() - frames)
        for run in _runs(rows, screens):
            if any(row.action is not None for row in run):
                episodes.append(self._episode(name, run, screens))
                skipped["unknown actions"] += sum(row.action is None for row in run)
            else:
                skipped["rows of games with no action"] += len(run)
        names = [f"{name} #{n + 1}" if len(episodes) > 1 else name for n in range(len(episodes))]
        named = zip(episodes, names, strict=True)
        return [replace(each, name=own, family=family) for each, own in named], skipped

    def _episode(self, name: str, run: list[Row], screens: Mapping[int, Path]) -> Episode:
        def frame(index: int) -> np.ndarray:
            seen = run[max(index - (self.frame_skip > 1), 0) : index + 1]
            return self._frame([self._screen(name, screens[row.frame]) for row in seen])

        tape, action = Tape(frame(0)), 0
        for start in range(0, len(run), self.frame_skip):
            held = run[start : start + self.frame_skip]
            action = mode([row.action for row in held if row.action is not None] or [action])
            # The frame after the last row was not kept, so the last row's stands in.
            after = frame(min(start + self.frame_skip, len(run) - 1))
            tape.add(action, sum(row.reward for row in held), after)
        scores = [row.score for row in run if row.score is not None]
        return tape.finish(run[-1].game_over, scores[-1] if scores else sum(tape.rewards))

    def _screen(self, name: str, path: Path) -> np.ndarray:
        """Grey (H, W), or RGB (H, W, 3)."""
        try:
            data = path.read_bytes() if path.stat().st_size <= _MAX_PNG_BYTES else b""
        except OSError as error:
            raise InputError(f"cannot read {path.name} of {name}: {error.strerror}") from error
        fits = data[12:24] == b"IHDR" + struct.pack(">II", WIDTH, HEIGHT)
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) if fits else None
        if image is None:
            raise InputError(f"{path.name} of {name} is not a whole PNG of {WIDTH} x {HEIGHT}")
        image = self.recolor(image) if self.recolor else image
        if self.obs.views[0].shape[0] == 3:
            return image[..., ::-1]
        # In bytes, OpenCV would round some colours otherwise than ALE does.
        return cv2.convertScaleAbs(cv2.transform(image.astype(np.float32), _LUMA))

    def _frame(self, screens: list[np.ndarray]) -> np.ndarray:
        (view,) = self.obs.views
        small = cv2.resize(np.max(screens, 0), view.shape[:0:-1], interpolation=cv2.INTER_AREA)
        return np.asarray(
            self.obs.pack({view.name: np.atleast_3d(small).transpose(2, 0, 1)[None]})[0]
        )


def _runs(rows: Sequence[Row], screens: Mapping[int, Path]) -> Iterator[list[Row]]:
    run: list[Row] = []
    for row in rows:
        # A log may mark game over in several rows running.
        if run and (row.frame != run[-1].frame + 1 or run[-1].game_over > row.game_over):
            yield run
            run = []
        if row.frame in screens:
            run.append(row)
    if run:
        yield run


def screens_in(folder: Path) -> dict[int, Path]:
    """By the number that ends each name."""
    matches = ((re.fullmatch(r"(?:\w*_)?(\d+)\.png", p.name, re.I), p) for p in folder.rglob("*"))
    return {int(match[1]): path for match, path in matches if match}


def choose_game(source: Path, found: set[str], asked: str | None) -> str:
    """Of the games that a source names, the one to import."""
    if asked and found and asked not in found:
        raise InputError(f"{source} holds {', '.join(sorted(found))}, and not {asked}")
    if not asked and len(found) != 1:
        games = f"holds {', '.join(sorted(found))}" if found else "does not name its game"
        raise InputError(f"{source} {games}; choose with --env")
    return asked or min(found)

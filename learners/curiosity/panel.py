"""Videos show the state model's predictions in this panel."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from playfield.learners.curiosity.network import CHANGES

_MOST_ROWS = 20
# These sizes are in pixels.
_ROW = 28
_LEFT = 250
_BAR = 64
_GAP = 6

_WHITE = 235, 235, 235
_GREY = 130, 130, 130
_TRACK = 50, 50, 50
_AMBER = 255, 180, 40


def beside(
    screen: np.ndarray,
    names: Sequence[str],
    values: np.ndarray,
    chances: np.ndarray,
    outcome: tuple[np.ndarray, float] | None = None,
) -> np.ndarray:
    """Return the screen with a panel beside it, which shows each variable's value and the chance
    given to each change. The `outcome` is the change that happened, which is marked, and the
    surprise."""
    rows = min(len(names), _MOST_ROWS)
    zoom = math.ceil(max(400, _ROW * (rows + 4)) / len(screen))
    screen = screen.repeat(zoom, 0).repeat(zoom, 1)
    panel = np.full((len(screen), _LEFT + len(CHANGES) * (_BAR + _GAP) + _GAP, 3), 20, np.uint8)

    def write(text: str, left: int, row: int) -> None:
        cv2.putText(panel, text, (left, _ROW * (row + 1)), 0, 0.45, _WHITE, 1, cv2.LINE_AA)

    def bar(left: int, row: int, width: int, share: float, color: tuple[int, ...]) -> None:
        lines = slice(_ROW * (row + 1) - 14, _ROW * (row + 1) + 2)
        panel[lines, left : left + width] = _TRACK
        panel[lines, left : left + int(np.ceil(width * min(share, 1)))] = color

    happened, surprise = outcome or (np.full(rows, -1), 0.0)
    for change, heading in enumerate(CHANGES):
        left = _LEFT + change * (_BAR + _GAP)
        write(heading, left, 0)
        for row in range(rows):
            color = _AMBER if happened[row] == change else _GREY
            bar(left, row + 1, _BAR, chances[row, change], color)
    for row in range(rows):
        write(f"{names[row][:22]} {values[row]:g}", 10, row + 1)
    write(f"surprise {surprise:.2f}", 10, rows + 2)
    bar(_LEFT, rows + 2, len(CHANGES) * (_BAR + _GAP) - _GAP, surprise, _AMBER)
    return np.hstack([screen, panel])

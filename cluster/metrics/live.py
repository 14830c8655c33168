"""A terminal shows a run's progress and its latest results in two lines, which are redrawn."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from playfield.cluster.terminal import Terminal
from playfield.replay.common.text import score_text

TREND_WIDTH = 16
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-~*^"


class LiveView:
    """The view keeps the score's history, the last evaluation and the last loss."""

    def __init__(self, terminal: Terminal, earlier_rows: Iterable[Mapping[str, float]]) -> None:
        self._blocks = _ASCII_BLOCKS if terminal.options.ascii_only else _BLOCKS
        self._scores: list[float] = []
        self._evaluation: float | None = None
        self.loss: float | None = None
        for row in earlier_rows:
            self.take(row)
        self.bar = Progress(
            BarColumn(12),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal,
            auto_refresh=False,
            transient=True,
            disable=not terminal.is_terminal,
        )
        self._task = self.bar.add_task("", total=1)

    def take(self, row: Mapping[str, float]) -> None:
        """Note a line of metrics."""
        if "score" in row:
            self._scores.append(row["score"])
        self._evaluation = row.get("eval_score", self._evaluation)

    def results(self, score: float | None, with_trend: bool) -> str:
        """Return the present training score, the last evaluation and the loss, as words."""
        parts = []
        if score is not None:
            line = trend([*self._scores, score], self._blocks) if with_trend else ""
            parts.append(f"score {score_text(score)} {line}".strip())
        if self._evaluation is not None:
            parts.append(f"eval {score_text(self._evaluation)}")
        if self.loss is not None:
            parts.append(f"loss {self.loss:.4g}")
        return " | ".join(parts)

    def show(self, progress: float, *lines: str) -> None:
        """Redraw the view, with these lines beside the bar."""
        text = "\n".join(filter(None, lines))
        self.bar.update(self._task, completed=progress, description=text, refresh=True)


def trend(values: Sequence[float], blocks: str = _BLOCKS) -> str:
    """Draw the values as a line of text, from the lowest block to the highest."""
    parts = np.array_split(np.array(values), min(len(values), TREND_WIDTH))
    means = np.array([part.mean() for part in parts])
    heights = (means - means.min()) / (np.ptp(means) or 1)
    return "".join(blocks[round(height * (len(blocks) - 1))] for height in heights)

"""A run's logs are files of JSON lines, in which every value is a number."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playfield.cluster.metrics.names import POSITION
from playfield.replay.common.errors import InputError

Row = dict[str, Any]
_EVALUATION = ("eval_score", "eval_env_steps")
_EPISODE = ("env_steps", "seconds", "score", "length")


def read_metrics(path: Path) -> Iterator[Row]:
    """Yield the lines of a file like `metrics.jsonl`, which need not exist."""
    for number, row in _numbered_rows(path, POSITION):
        if len(row.keys() & _EVALUATION) == 1:
            raise _broken(path, number, POSITION + _EVALUATION)
        yield row


def read_scores(path: Path) -> Iterator[Row]:
    """Yield the lines of a file like `scores.jsonl`, which need not exist."""
    return (row for _, row in _numbered_rows(path, _EPISODE))


def _numbered_rows(path: Path, keys: tuple[str, ...]) -> Iterator[tuple[int, Row]]:
    """A kill can leave the last line unfinished."""
    if not path.exists():
        return
    needed = set(keys)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                if not (line.strip() and line.endswith("\n")):
                    continue
                row = None
            has_keys = isinstance(row, dict) and row.keys() >= needed
            if not (has_keys and all(isinstance(value, (int, float)) for value in row.values())):
                raise _broken(path, number, keys)
            yield number, row


def _broken(path: Path, number: int, keys: tuple[str, ...]) -> InputError:
    return InputError(
        f"{path} is broken: line {number} should be a JSON object of numbers, "
        f"with {', '.join(keys)} among them"
    )

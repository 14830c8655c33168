"""A worker's output is not shown under Ray, so it returns its warnings for the driver to print."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from typing_extensions import override


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.notices: list[str] = []

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.notices.append(record.getMessage())


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Yield a list that gains each warning that one of Playfield's modules logs meanwhile."""
    logger = logging.getLogger("playfield")
    collector = _Collector()
    logger.addHandler(collector)
    try:
        yield collector.notices
    finally:
        logger.removeHandler(collector)

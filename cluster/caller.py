"""Whoever starts a task says how it is to report, and may ask it to stop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from typing_extensions import override

from playfield.cluster.metrics.loggers import Logger
from playfield.cluster.terminal import Terminal

Callback = Callable[[dict[str, float]], object]


@dataclass
class Caller(Logger):
    """The caller is the command line, a grid or a program. As a logger, it passes everything on to
    that caller's own code, whose errors must not keep the run from saving."""

    terminal: Terminal
    callback: Callback | None = None
    loggers: Sequence[Logger] = ()
    # It is told when the run has claimed its workers, and when it is about to let them go.
    on_claim: Callable[[bool], None] = field(default=lambda has_workers: None)
    wants_to_stop: bool = False
    error: BaseException | None = None  # from the caller's own code, raised once the run is saved

    def for_inner_run(self) -> "Caller":
        """Return the caller of a run that only makes a dataset, and so has no callback."""
        return Caller(self.terminal, on_claim=self.on_claim)

    @override
    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self.error:
            return
        with self._keeping_error():
            for logger in self.loggers:
                logger.write(step, dict(scalars))
            if self.callback and not self.wants_to_stop:
                answer = self.callback(dict(scalars))
                self.wants_to_stop = isinstance(answer, bool | np.bool_) and not answer

    @override
    def video(self, path: Path) -> None:
        with self._keeping_error():
            for logger in self.loggers:
                logger.video(path)

    @override
    def close(self) -> None:
        for logger in self.loggers:
            logger.close()

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # a tuner may end a trial with either
            self.error = self.error or error

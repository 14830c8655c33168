"""A part learns its settings from a bench, and reports each figure to it as soon as it has one."""

import json
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Bench:
    """The bench appends to the files that all parts share."""

    part: str
    device: str
    out: str
    baseline: str | None = None

    @property
    def on_gpu(self) -> bool:
        """Tell whether this is the real thing, and not a rehearsal."""
        return self.device == "cuda"

    def check(self, what: str, error: float, at_most: float) -> None:
        """Record an error, which the table shows only if it is too large."""
        self._judge(what, error, f"at most {at_most:g}", error <= at_most, is_shown=False)

    def target(self, what: str, value: float, bound: float, at_most: bool = False) -> None:
        """Record a speed or a score. Its bound is an H100's, so a rehearsal is not held to it."""
        met = value <= bound if at_most else value >= bound
        wanted = f"at {'most' if at_most else 'least'} {bound:,g}"
        self._judge(what, value, wanted, met if self.on_gpu else None, is_shown=True)

    def note(self, text: str, is_shown: bool = True) -> None:
        """Record what has no target."""
        self._report(text, is_shown=is_shown)

    def fail(self, text: str) -> None:
        """Record a failure that has no figure."""
        self._report(f"FAILED: {text}", met=False)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record an error as a failure and go on, since time on a GPU is dear."""
        try:
            yield
        except Exception as error:
            print(f"[{self.part}] {traceback.format_exc()}", end="")
            cause = " ".join(str(error).split())[:300]
            self.fail(f"{what}: {type(error).__name__}: {cause}")

    def recorded(self, what: str) -> float | None:
        """Return the figure that an earlier part gave this name, if any did."""
        rows = map(json.loads, Path(self.out, "results.jsonl").read_text().splitlines())
        return next((row["value"] for row in rows if row.get("what") == what), None)

    def append(self, file: str, row: dict[str, Any]) -> None:
        """Add a line to one of the files of results."""
        with Path(self.out, file).open("a") as results:
            results.write(f"{json.dumps({'part': self.part} | row)}\n")

    def _judge(
        self, what: str, value: float, wanted: str, met: bool | None, is_shown: bool
    ) -> None:
        figure = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        verdict = {True: "met", False: "MISSED", None: "not judged on a CPU"}[met]
        self._report(
            f"{what}: {figure}; {wanted}: {verdict}",
            what=what,
            value=value if math.isfinite(value) else None,
            met=met,
            is_shown=is_shown,
        )

    def _report(self, text: str, **fields: Any) -> None:
        print(f"[{self.part}] {text}")
        self.append("results.jsonl", {"text": text, **fields})

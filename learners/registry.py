"""Every algorithm, by the name that `--algo` takes."""

from typing import Any

from learners.algorithm import Algorithm
from learners.rainbow import Rainbow

ALGORITHMS: dict[str, Algorithm[Any]] = {"rainbow": Rainbow()}

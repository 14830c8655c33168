"""Every algorithm, by the name that `--algo` takes."""

from typing import Any

from playfield.learners.a2c import A2C
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.curiosity import Curiosity
from playfield.learners.dt_rwkv import DecisionRwkv
from playfield.learners.rainbow import Rainbow
from playfield.learners.styles import Styles

ALGORITHMS: dict[str, Algorithm[Any]] = {
    "rainbow": Rainbow(),
    "a2c": A2C(),
    "dt-rwkv": DecisionRwkv(),
    "styles": Styles(),
    "curiosity": Curiosity(),
}

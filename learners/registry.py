"""Every algorithm, by the name that `--algo` takes."""

from typing import Any

from learners.a2c import A2C
from learners.algorithm import Algorithm
from learners.curiosity import Curiosity
from learners.dt_rwkv import DecisionRwkv
from learners.rainbow import Rainbow
from learners.styles import Styles

ALGORITHMS: dict[str, Algorithm[Any]] = {
    "rainbow": Rainbow(),
    "a2c": A2C(),
    "dt-rwkv": DecisionRwkv(),
    "styles": Styles(),
    "curiosity": Curiosity(),
}

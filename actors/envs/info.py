"""An episode is logged with the numbers in its env's last `info`."""

import sys
from collections.abc import Iterator, Mapping

import numpy as np

MAX_DEPTH = 4  # of dicts within dicts


def numbers_in(info: object) -> dict[str, float]:
    """Return the finite numbers and switches, by name. `{"a": {"b": 1}}` gives `a_b`."""
    return dict(_named_numbers(info, "", MAX_DEPTH))


def _named_numbers(info: object, prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    if not isinstance(info, Mapping) or depth == 0:
        return
    for key, value in info.items():
        is_one_value = isinstance(value, np.generic | np.ndarray) and value.size == 1
        plain = value.item() if is_one_value else value
        if not isinstance(plain, int | float):
            yield from _named_numbers(plain, f"{prefix}{key}_", depth - 1)
        elif abs(plain) <= sys.float_info.max:
            yield f"{prefix}{key}", float(plain)

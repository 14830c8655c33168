"""An env's keywords are kept as one JSON string, so that every file of settings stays flat."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

_EXAMPLE = '{"difficulty": 1}'


def canonical(keywords: Any) -> str | None:
    """Return one spelling of a mapping or of its JSON, or None if it is empty.

    Raise ValueError for anything else, and for a value that JSON could not give back.
    """
    try:
        if isinstance(keywords, str):
            keywords = json.loads(keywords, object_pairs_hook=without_repeats)
        if not isinstance(keywords, Mapping):
            raise ValueError(f"should be a JSON object, such as {_EXAMPLE}")
        text = json.dumps(_as_json(keywords), sort_keys=True, ensure_ascii=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"should be a JSON object, such as {_EXAMPLE} ({error})") from error
    except RecursionError as error:
        raise ValueError("is nested too deeply") from error
    return text if keywords else None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict, and raise ValueError if one would silently replace another."""
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is set twice")
        values[key] = value
    return values


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"the key {key!r} should be a string, as JSON's are")
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (is_number or isinstance(value, str) or value is None):
        raise ValueError(f"{value!r} is no JSON value; register an env that is made with it")
    return value

"""A learner's attributes are saved as named arrays, so that an algorithm needs no code for that.

Modules, optimizers and tensors are restored in place. Other data, such as a number or a list that
has grown, is described by a skeleton in JSON. That is saved only if it has changed since the
learner was built, so a value that came from the config follows the config of a resumed run.
"""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.interfaces import Weights
from playfield.actors.settings import Settings
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors, under

_SKELETON = ".json"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
# These hold nothing that learning changes. A generator starts anew from the resumed run's seed.
_STATELESS = (
    Settings,
    DataParallel,
    Path,
    range,
    torch.device,
    torch.dtype,
    torch.Generator,
    np.random.Generator,
)


def skeletons(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the present skeleton of each attribute, for `save_attributes` to compare with."""
    return {name: json.dumps(_save(name, value, None)) for name, value in attributes.items()}


def save_attributes(attributes: Mapping[str, Any], at_start: Mapping[str, str]) -> Weights:
    """Return the arrays from which `load_attributes` restores these."""
    arrays: Weights = {}
    for name, value in attributes.items():
        skeleton = json.dumps(_save(name, value, arrays))
        if skeleton != at_start.get(name):
            arrays[name + _SKELETON] = _text_array(skeleton)
    return arrays


def load_attributes(
    attributes: Mapping[str, Any], arrays: Weights, device: torch.device
) -> dict[str, Any]:
    """Return each attribute as it was saved, also any that a new learner does not have yet."""
    plans = skeletons(attributes)
    for key, array in arrays.items():
        if key.endswith(_SKELETON) and "/" not in key:
            plans[key.removesuffix(_SKELETON)] = array.tobytes().decode()
    loader = _Loader(arrays, device)
    return {
        name: loader.load(name, json.loads(plan), attributes.get(name))
        for name, plan in plans.items()
    }


def _save(key: str, value: Any, arrays: Weights | None) -> Any:
    """Return a value's skeleton. With `arrays`, also add its tensors to them."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {
            "dict": [
                [_save(key, n, None), _save(f"{key}/{n}", v, arrays)] for n, v in value.items()
            ]
        }
    if isinstance(value, list | tuple | set | deque):
        items = [_save(f"{key}/{number}", each, arrays) for number, each in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        return {next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)): items}
    if isinstance(value, Tensor | np.ndarray):
        if arrays is not None:
            arrays |= to_arrays({key: value}) if isinstance(value, Tensor) else {key: value.copy()}
        return {"tensor" if isinstance(value, Tensor) else "array": None}
    if isinstance(value, Optimizer) or (
        hasattr(value, "state_dict") and not isinstance(value, type)
    ):
        if arrays is not None:
            arrays |= _save_object(key, value)
        return {"object": None}
    is_frozen = is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    if callable(value) or is_frozen or isinstance(value, _STATELESS):
        return {"kept": None}
    raise TypeError(
        f"a checkpoint cannot hold the learner's `{key}`, a {type(value).__name__}; give it "
        "state_dict() and load_state_dict(), or start its name with an underscore to leave it out"
    )


def _save_object(key: str, value: Any) -> Weights:
    if isinstance(value, nn.Module):
        return to_arrays(value.state_dict(), f"{key}/")
    if isinstance(value, Optimizer):
        return value.save(_prefix_of_optimizer(key))
    state = value.state_dict()
    if _is_learner(value):
        return {f"{key}/{name}": array for name, array in state.items()}
    arrays: Weights = {}
    skeleton = json.dumps(_save(key, state, arrays))
    return arrays | {f"{key}/{_SKELETON}": _text_array(skeleton)}


class _Loader:
    def __init__(self, arrays: Weights, device: torch.device) -> None:
        self._arrays = arrays
        self._device = device

    def load(self, key: str, skeleton: Any, present: Any) -> Any:
        """Return the saved value. `present` is what the new learner has in its place."""
        if not isinstance(skeleton, dict):
            return present if isinstance(present, np.generic) and present == skeleton else skeleton
        kind, items = next(iter(skeleton.items()))
        if kind == "dict":
            return self._load_dict(key, items, present)
        if kind == "tensor":
            saved = torch.tensor(self._arrays[key])
            if isinstance(present, Tensor) and present.shape == saved.shape:
                present.detach().copy_(saved)
                return present
            return saved.to(self._device)
        if kind == "array":
            return self._arrays[key].copy()
        if kind == "object":
            self._load_object(key, present)
        if kind in ("object", "kept"):
            return present
        before = list(present) if isinstance(present, list | tuple | deque) else []
        loaded = [
            self.load(f"{key}/{number}", each, before[number] if number < len(before) else None)
            for number, each in enumerate(items)
        ]
        if kind == "deque":
            return deque(loaded, skeleton["maxlen"])
        if hasattr(present, "_make"):  # a named tuple
            return present._make(loaded)
        return torch.Size(loaded) if isinstance(present, torch.Size) else _SEQUENCES[kind](loaded)

    def _load_dict(self, key: str, items: list[Any], present: Any) -> dict[Any, Any]:
        """A dict is filled in place, since it may be a `defaultdict`, or shared."""
        target = present if isinstance(present, dict) else {}
        loaded = {}
        for saved_name, each in items:
            name = self.load(key, saved_name, None)
            loaded[name] = self.load(f"{key}/{name}", each, target.get(name))
        target.clear()
        target.update(loaded)
        return target

    def _load_object(self, key: str, present: Any) -> None:
        arrays = self._arrays
        if present is None:
            raise KeyError(
                f"the learner should create `{key}` in __init__, so that it can be restored"
            )
        if isinstance(present, nn.Module):
            present.load_state_dict(to_tensors(arrays, f"{key}/"))
        elif isinstance(present, Optimizer):
            present.load(arrays, _prefix_of_optimizer(key))
        elif _is_learner(present):
            present.load_state_dict(under(arrays, f"{key}/"))
        else:
            skeleton = json.loads(arrays[f"{key}/{_SKELETON}"].tobytes())
            present.load_state_dict(self.load(key, skeleton, present.state_dict()))


def _is_learner(value: Any) -> bool:
    from playfield.learners.core.learner import Learner  # which imports this module

    return isinstance(value, Learner)


def _prefix_of_optimizer(key: str) -> str:
    """The checkpoint format calls a learner's main optimizer `adam`."""
    return "adam/" if key == "optimizer" else f"{key}/"


def _text_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)

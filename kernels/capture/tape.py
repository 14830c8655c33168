"""A tape is a straight line of torch's operators, with no Python left between them."""

import pickle
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Generator, Tensor
from typing_extensions import override


@dataclass(frozen=True)
class Ref:
    """A reference names an input of a tape, or a result of one of its steps."""

    number: int


class Layout(NamedTuple):
    """A layout is all of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        """Return this tensor's layout."""
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        """Return a new tensor with this layout."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.zeros(max(last + 1, 0), dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides)


class Step(NamedTuple):
    """A step is one call of an operator, such as `aten.add.Tensor`."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref, ...]


@dataclass(frozen=True)
class Tape:
    """A tape may change its inputs in place, as an optimizer does with the weights."""

    inputs: dict[Ref, Layout]
    steps: list[Step]
    outputs: list[Ref]

    def run(self, inputs: Sequence[Tensor], instead: Mapping[str, Any] = {}) -> list[Tensor]:
        """Call each operator, or what stands for it `instead`. Return copies of the outputs."""
        values = dict(zip(self.inputs, inputs, strict=True))
        with torch.no_grad():
            for step, spent in zip(self.steps, self._last_uses, strict=True):
                operator: Any = reduce(getattr, step.operator.split("."), torch.ops)
                operator = instead.get(step.operator, operator)
                args, kwargs = replaced((step.args, step.kwargs), Ref, values.__getitem__)
                results = found(operator(*args, **kwargs), Tensor)
                values.update(zip(step.results, results, strict=True))
                for ref in spent:
                    del values[ref]
            return [values[ref].clone() for ref in self.outputs]

    def save(self, file: BinaryIO) -> None:
        """Write the tape for `pickle.load`, in a process that has none of the user's modules."""
        _Pickler(file).dump(self)

    def text(self) -> str:
        """Return the whole tape as text, which is the same in any process."""
        steps = replaced([tuple(step) for step in self.steps], Generator, lambda _: "rng")
        return repr((self.inputs, steps, self.outputs))

    @cached_property
    def _last_uses(self) -> list[set[Ref]]:
        """Return the values that each step is the last to need, so that their memory is reused."""
        seen = set(self.outputs)
        spent = []
        for step in reversed(self.steps):
            spent.append(set(found(step, Ref)) - seen)
            seen |= spent[-1]
        return spent[::-1]


class _Pickler(pickle.Pickler):
    @override
    def reducer_override(self, value: Any) -> Any:
        # Pickle would look these up through whichever module first imported torch.
        if isinstance(value, torch.memory_format | torch.layout | torch.dtype):
            return pkgutil.resolve_name, (str(value),)
        return NotImplemented


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Return nested lists, tuples and dicts, with each item of this kind changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(replaced(each, kind, change) for each in value)
    if type(value) is dict:
        return {name: replaced(each, kind, change) for name, each in value.items()}
    return value


def found(value: Any, kind: type) -> Sequence[Any]:
    """Return the items of this kind in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, list | tuple | dict)
    return [item for each in items for item in found(each, kind)] if is_nested else []

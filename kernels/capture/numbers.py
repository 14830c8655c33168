"""Numbers that differ from call to call, such as a count of updates, must not freeze in a tape.

While a function is recorded, it gets a `Number` in place of each. Arithmetic on one is remembered,
and is done again before every replay. A branch on one becomes a guard: the tape is replayed only
in calls that would take the same branch.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Formula = Callable[[Sequence[float]], Any]  # of a call's varying numbers


class Guard(NamedTuple):
    """A tape holds only for calls in which this formula has this value."""

    formula: Formula
    value: Any


class Number:
    """This stands for a Python number. It is no `float`, which C code could read unnoticed."""

    def __init__(self, value: Any, formula: Formula, guards: list[Guard]) -> None:
        self.value = value
        self.formula = formula
        self._guards = guards

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` takes the branch that it would for the plain number."""
        return type(self.value)

    def apply(self, function: Callable[..., Any], *args: Any) -> "Number":
        """Return `function` of these numbers, of which any may vary."""
        formulas = list(map(formula_of, args))
        return Number(
            function(*map(value_of, args)),
            lambda numbers: function(*[formula(numbers) for formula in formulas]),
            self._guards,
        )

    def _read(self, function: Callable[[Any], Any]) -> Any:
        result = self.apply(function, self)
        self._guards.append(Guard(result.formula, result.value))
        return result.value

    def __bool__(self) -> bool:
        return bool(self._read(bool))

    def __float__(self) -> float:
        return float(self._read(float))

    def __int__(self) -> int:
        return int(self._read(int))

    def __index__(self) -> int:
        return int(self._read(operator.index))

    def __hash__(self) -> int:
        return int(self._read(hash))

    def __format__(self, spec: str) -> str:
        return str(self._read(lambda value: format(value, spec)))

    def __str__(self) -> str:
        return format(self)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """This lets torch take a Number where it takes a tensor. The recorder then makes it one."""
        return NotImplemented


def value_of(number: Any) -> Any:
    """Return what a number, which may vary, is in this call."""
    return number.value if isinstance(number, Number) else number


def formula_of(number: Any) -> Formula:
    """Return what gives a number, which may vary, in any call."""
    return number.formula if isinstance(number, Number) else lambda _: number


def recomputed(function: Callable[..., float], *numbers: float) -> float:
    """Return `function(*numbers)`. A replay calls it again, so it may use the `math` module."""
    varying = [each for each in numbers if isinstance(each, Number)]
    return varying[0].apply(function, *numbers) if varying else function(*numbers)  # type: ignore[return-value]


def as_tensor(value: float, device: torch.device) -> Tensor:
    """Return a scalar of torch's default type for this number."""
    return torch.full((), value, device=device)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        return self.apply(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor"):
    setattr(Number, f"__{_name.strip('_')}__", _method(getattr(operator, _name)))
    setattr(Number, f"__r{_name.strip('_')}__", _method(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil):
    setattr(Number, f"__{_function.__name__}__", _method(_function))

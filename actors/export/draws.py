"""NumPy's generator cannot go into an ONNX graph, so an exported policy draws with torch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

_EDGE = 2**-24  # the gap between 1 and the float32 below it
_active: ContextVar["Draws | None"] = ContextVar("draws", default=None)


class UnexportableError(Exception):
    """A policy does something that a graph cannot. The message follows the word "since"."""


class Draws:
    """This stands in for the generator of `Policy.draw`, and has the same methods for tensors.

    Every number comes from `uniform(shape)`, so those uniform numbers are enough to repeat a step.
    """

    def __init__(self, greedy: bool, uniform: Callable[[Any], Tensor] = torch.rand) -> None:
        self.greedy = greedy
        self.uniforms: list[Tensor] = []  # all that were drawn, in order
        self._uniform = uniform

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have every policy draw from this inside."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def random(self, size: Any = ()) -> Tensor:
        """Draw between 0 and 1. Both ends are left out, so that logarithms stay finite."""
        shape = tuple(size) if isinstance(size, tuple | list) else (size,)
        self.uniforms.append(self._uniform(shape))
        return self.uniforms[-1].clamp(_EDGE, 1 - _EDGE)

    def uniform(self, low: float = 0, high: float = 1, size: Any = ()) -> Tensor:
        """Draw between `low` and `high`."""
        return low + (high - low) * self.random(size)

    def integers(self, low: int, high: int | None = None, size: Any = ()) -> Tensor:
        """Draw whole numbers from `low` to `high` - 1, or with no `high` from 0 to `low` - 1."""
        start, count = (0, low) if high is None else (low, high - low)
        return start + (count * self.random(size)).long()

    def gumbel(self, loc: float = 0, scale: float = 1, size: Any = ()) -> Tensor:
        """Draw from a Gumbel distribution, by inverting its distribution function."""
        return loc - scale * (-self.random(size).log()).log()

    def normal(self, loc: float = 0, scale: float = 1, size: Any = ()) -> Tensor:
        """Draw from a normal distribution, by the Box-Muller transform."""
        radius = (-2 * self.random(size).log()).sqrt()
        return loc + scale * radius * (2 * math.pi * self.random(size)).cos()

    def standard_normal(self, size: Any = ()) -> Tensor:
        """Draw from the normal distribution with mean 0 and variance 1."""
        return self.normal(size=size)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnexportableError(
            f"it draws with rng.{name}, and a graph has only random, uniform, integers, gumbel, "
            "normal and standard_normal"
        )


def draws_in_use() -> Draws | None:
    """Return what a policy draws from while it is exported, and None at any other time."""
    return _active.get()


def exports_no_draw(noise: float | Tensor) -> bool:
    """Tell whether an export takes the best action in place of a draw with this much `noise`,
    which is an epsilon or a temperature. Outside an export, even no noise uses up its draws."""
    draws = _active.get()
    if draws is None:
        return False
    return draws.greedy or (not isinstance(noise, Tensor) and noise == 0)

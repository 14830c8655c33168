"""A replay runs no Python, so all that a function could read or change there must be watched."""

import random
import site
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Generator, Tensor

from .errors import UncapturableError
from .numbers import Number
from .recorder import memory_of

Path = tuple[Any, ...]  # the keys that lead to a value
_MOST_VALUES = 200_000
_MOST_ARRAY_BYTES = 1 << 26
_INSTALLED = tuple(site.getsitepackages())
_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
# The code of these keeps no state of an algorithm's in globals, and would be long to walk.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "pydantic", "torch", __name__.partition(".")[0]}


class Snapshot:
    """A snapshot holds the Python values that can be reached from an object. That includes the
    globals which its methods name. Of a tensor it holds only where it is in memory."""

    def __init__(self, owner: object, restorable: bool = False) -> None:
        self.names_gradients = False  # whether a user's code mentions `grad`
        self._restorable = restorable
        self.values: dict[Path, Any] = {}  # each in a form that can be compared
        self.slots: dict[Path, tuple[Any, Any]] = {}  # the dict or list, and the key in it
        self.draws: dict[Path, Any] = {}  # the states of random generators
        self.gradients: list[tuple[Tensor, Tensor | None]] = []
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Path, Any]] = deque([((), owner)])
        self._watch_draws(("random",), random.getstate, random.setstate)
        self._watch_draws(("np.random",), np.random.get_state, np.random.set_state)
        while self._waiting:
            self._visit(*self._waiting.popleft())
            if len(self.values) > _MOST_VALUES:
                raise UncapturableError("it holds too many Python objects to watch")

    def read(self, path: Path) -> Any:
        """Return what a slot holds now."""
        holder, key = self.slots[path]
        return holder[key]

    def write(self, path: Path, value: Any) -> None:
        """Put a value in a slot."""
        holder, key = self.slots[path]
        holder[key] = value

    def differences(self, other: "Snapshot") -> list[Path]:
        """Return the paths at which the two have different values, or only one has any."""
        missing = object()
        paths = self.values | other.values
        return [p for p in paths if self.values.get(p, missing) != other.values.get(p, missing)]

    def restore(self) -> None:
        """Make everything as it was when the snapshot was taken."""
        assert self._restorable
        for undo in self._undo:
            undo()
        for tensor, gradient in self.gradients:
            tensor.grad = gradient

    def _visit(self, path: Path, value: Any) -> None:
        self.values[path] = _fingerprint(value)
        if isinstance(value, (*_PLAIN, Number, Generator)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.requires_grad and value.is_leaf:
                self.gradients.append((value, value.grad))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._watch_draws(path, lambda: bits.state, partial(setattr, bits, "state"))
        elif isinstance(value, np.random.RandomState):
            self._watch_draws(path, value.get_state, value.set_state)
        elif isinstance(value, random.Random):
            self._watch_draws(path, value.getstate, value.setstate)
        elif isinstance(value, np.ndarray):
            if self._restorable and value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, ModuleType):
            file = vars(value).get("__file__") or _INSTALLED[0]
            if not (_is_library(value.__name__) or file.startswith(_INSTALLED)):
                self._follow_globals(path, vars(value), [n for n in vars(value) if n[:2] != "__"])
        elif isinstance(value, dict | list | set | deque):
            self._undo.append(partial(_refill, value, value.copy()))
            self._follow(path, value)
        elif isinstance(value, tuple | frozenset):
            self._follow(path, value)
        elif isinstance(value, Iterator):
            raise UncapturableError(f"it holds an iterator, {name_of(path)}")
        elif isinstance(value, type | FunctionType | MethodType | CellType | partial):
            self._visit_code(path, value)
        else:
            self._waiting.append(((*path, "__class__"), type(value)))
            if isinstance(getattr(value, "__dict__", None), dict):
                self._undo.append(partial(_refill, vars(value), vars(value).copy()))
                self._follow(path, vars(value))
            for name in getattr(type(value), "__slots__", ()):
                if not name.startswith("__") and hasattr(value, name):
                    self._follow_attribute(path, value, name)

    def _visit_code(self, path: Path, code: Any) -> None:
        if isinstance(code, MethodType):
            self._follow(path, (code.__self__, code.__func__))
        elif isinstance(code, partial):
            self._follow(path, (code.func, code.args, code.keywords))
        elif isinstance(code, CellType):
            if code != CellType():  # which is an empty one
                self._follow_attribute(path, code, "cell_contents")
        elif isinstance(code, FunctionType):
            self._follow(path, (*(code.__closure__ or ()), *(code.__defaults__ or ())))
            if not _is_library(code.__module__):
                names = _names_in(code.__code__)
                self.names_gradients |= "grad" in names
                self._follow_globals(
                    path, code.__globals__, sorted(names & code.__globals__.keys())
                )
        elif not _is_library(code.__module__):
            self._follow(path, code.__bases__)
            for name, value in vars(code).items():
                if isinstance(value, staticmethod | classmethod | property):
                    inner = value.fget if isinstance(value, property) else value.__func__
                    self._waiting.append(((*path, name), inner))
                elif name == "__call__" or not name.startswith(("__", "_abc_", "model_")):
                    self._follow_attribute(path, code, name)

    def _follow(self, path: Path, holder: Any, keys: Iterable[Any] | None = None) -> None:
        if isinstance(holder, dict):
            items = [(key, holder[key]) for key in (holder if keys is None else keys)]
        else:
            items = list(enumerate(holder))
        for key, value in items:
            inner = (*path, key if isinstance(key, _PLAIN) else id(key))
            if isinstance(holder, dict | list):
                self.slots[inner] = holder, key
            self._waiting.append((inner, value))

    def _follow_globals(self, path: Path, namespace: dict[str, Any], names: list[str]) -> None:
        self._undo.append(partial(namespace.update, {name: namespace[name] for name in names}))
        self._follow(path, namespace, names)

    def _follow_attribute(self, path: Path, holder: Any, name: str) -> None:
        value = getattr(holder, name, None)

        def undo() -> None:
            if getattr(holder, name, None) is not value:
                setattr(holder, name, value)

        if not callable(value):
            self._undo.append(undo)
        self._waiting.append(((*path, name), value))

    def _watch_draws(self, path: Path, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        state = get()
        parts = state if isinstance(state, tuple) else [repr(state)]
        self.draws[path] = [_fingerprint(p) if isinstance(p, np.ndarray) else p for p in parts]
        self._undo.append(partial(put, state))


def name_of(path: Path) -> str:
    """Return a path as a user would know it."""
    return "`" + ".".join(key for key in path if isinstance(key, str) and key[:2] != "__") + "`"


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Number | type):
        return id(value)
    if isinstance(value, _PLAIN):
        return type(value), repr(value)  # under which NaN equals itself, and 1 is not 1.0
    if isinstance(value, Tensor):
        has_gradient = value.is_leaf and value.grad is not None
        return memory_of(value), value.requires_grad, has_gradient
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            return id(value)
        if value.nbytes > _MOST_ARRAY_BYTES:
            raise UncapturableError("it holds a NumPy array that is too large to watch")
        return value.shape, zlib.crc32(value.tobytes())
    return id(value.__code__) if isinstance(value, FunctionType) else type(value)


def _refill(container: Any, contents: Any) -> None:
    """Another thread may be reading the container, so it is only touched if it has changed."""
    parts = (container.values(), contents.values()) if isinstance(container, dict) else None
    now, then = parts or (container, contents)
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)

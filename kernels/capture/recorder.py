"""The recorder writes down the operators that a function calls, those of its backward pass too."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from typing_extensions import override

from .errors import UncapturableError
from .numbers import Guard, Number, as_tensor, formula_of
from .tape import Layout, Ref, Step, Tape, found, replaced

aten = torch.ops.aten
Source = Callable[[Sequence[float]], Tensor]  # makes an input of a tape, from a call's numbers
_READS = {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_MASKS = (torch.bool, torch.uint8)
_active: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


def is_recording() -> bool:
    """Tell whether the caller is being recorded, and so must compute with torch alone."""
    return _active.get() is not None


def drawn(
    rng: np.random.Generator,
    draw: Callable[[np.random.Generator], np.ndarray],
    device: torch.device,
) -> Tensor:
    """Return `draw(rng)` on a device. Each replay draws anew."""

    recorder = _active.get()
    if recorder is None:
        return torch.from_numpy(draw(rng)).to(device)
    guards = len(recorder.guards)
    # The rehearsal draws from a copy, so that any other use of `rng` in it stands out.
    example = draw(copy.deepcopy(rng))
    if len(recorder.guards) > guards:
        raise UncapturableError("a function that draws depends on a changing number")
    return recorder.add_source(
        lambda _: torch.from_numpy(draw(rng)).to(device),
        lambda _: torch.from_numpy(example).to(device),
    )


def varying(number: float | Tensor) -> float | Tensor:
    """Return this number. In a recording it becomes a tensor, so that one tape suits any value."""
    recorder = _active.get()
    return number if recorder is None or isinstance(number, Tensor) else recorder.add_number(number)


class Recorder(TorchDispatchMode):
    """The recorder knows a tensor by its memory, since autograd makes new objects for old ones."""

    def __init__(self, device: torch.device, numbers: Sequence[float]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.given: dict[Ref, Tensor] = {}  # the inputs that were there before the call
        self.sources: dict[Ref, Source] = {}  # the other inputs
        self.guards: list[Guard] = []
        self.made_by_sources: list[Tensor] = []
        self.generators: dict[Generator, Tensor] = {}  # with their states before the call
        self.constants = hashlib.sha256()  # of the tensors that were made from Python's data
        self._device = device
        self._numbers = numbers
        self._inputs: dict[Ref, Layout] = {}
        self._steps: list[Step] = []
        self._refs: dict[tuple[Any, ...], Ref] = {}
        self._made: set[StorageWeakRef] = set()
        self._written: set[StorageWeakRef] = set()
        self._originals: list[tuple[Tensor, Tensor]] = []
        self._count = itertools.count()
        self._paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares a second of imports

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Record what happens inside, and then undo what it did to tensors and generators."""
        self._note_generator(default_generator(self._device))
        token = _active.set(self)
        try:
            with _Guarding(self), self:
                yield
        finally:
            _active.reset(token)
            put_back(self._originals)
            self._originals.clear()
            for generator, state in self.generators.items():
                generator.set_state(state)

    def tape(self, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> Tape:
        """Return what was recorded, as a tape that takes its inputs in this order."""
        return Tape({ref: self._inputs[ref] for ref in inputs}, self._steps, list(outputs))

    def has_written(self, tensor: Tensor) -> bool:
        """Tell whether an operator has changed this tensor's memory in place."""
        return memory_of(tensor)[0] in self._written

    def add_number(self, number: Any) -> Tensor:
        """Return a number as an input of the tape."""
        formula = formula_of(number)
        device = self._device
        return self.add_source(lambda numbers: as_tensor(formula(numbers), device))

    def add_source(self, source: Source, in_rehearsal: Source | None = None) -> Tensor:
        """Return what a source makes, as an input of the tape."""
        with self._pausing():
            tensor = (in_rehearsal or source)(self._numbers)
        ref = self._add_result(tensor)
        self._inputs[ref] = Layout.of(tensor)
        self.sources[ref] = source
        self.made_by_sources.append(tensor)
        return tensor

    def ref(self, tensor: Tensor) -> Ref:
        """Return the tape's name for a tensor. One that is new to it becomes an input."""
        if tensor.layout != torch.strided or is_traceable_wrapper_subclass(tensor):
            raise UncapturableError("it uses a special kind of tensor")
        key = memory_of(tensor)
        if key not in self._refs:
            if key[0] in self._made:
                raise UncapturableError("it makes a tensor outside torch's operators")
            self._refs[key] = ref = Ref(next(self._count))
            self._inputs[ref] = Layout.of(tensor)
            self.given[ref] = tensor = tensor.detach()
            self._originals.append((tensor, tensor.clone()))
        return self._refs[key]

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused or func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        _refuse_reading(func, args)
        if func is aten.lift_fresh.default:
            with self._pausing():
                self.constants.update(
                    args[0].cpu().flatten().contiguous().view(torch.uint8).numpy()
                )
            func = aten.clone.default  # since each call may change it
        elif any(each.device.type != self._device.type for each in self._new(args)):
            raise UncapturableError("it holds a tensor on another device")
        for generator in found((args, kwargs), Generator):
            self._note_generator(generator)
        if torch.Tag.nondeterministic_seeded in func.tags and self._device.type == "cpu":
            return self._draw(func, args, kwargs)
        return self._add_step(func, args, kwargs)

    def _new(self, args: tuple[Any, ...]) -> list[Tensor]:
        return [each for each in found(args, Tensor) if memory_of(each) not in self._refs]

    def _add_step(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(func)
        if torch.Tag.inplace_view in func.tags:  # the old shape may live on in another object
            name = name.replace("_.", ".")
            if memory_of(args[0])[0] not in self._made:
                raise UncapturableError(f"it reshapes a lasting tensor in place, with {func}")
        refs, keyword_refs = replaced((args, kwargs), Tensor, self.ref)
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self._written.update(memory_of(each)[0] for each in found(value, Tensor))
        result = func(*args, **kwargs)
        tensors = found(result, Tensor)
        is_alias = func.is_view and all(memory_of(each) in self._refs for each in tensors)
        if not is_alias:
            inputs = {
                StorageWeakRef(each.untyped_storage()) for each in found((args, kwargs), Tensor)
            }
            results = tuple(self._add_result(each, inputs) for each in tensors)
            self._steps.append(Step(name, refs, keyword_refs, results))
        return result

    def _add_result(self, tensor: Tensor, inputs: Any = ()) -> Ref:
        key = memory_of(tensor)
        if key[0] not in inputs:
            self._made.add(key[0])
        self._refs[key] = Ref(next(self._count))
        return self._refs[key]

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiler has random numbers of its own. So that a replay gets those of an eager call,
        they are drawn before it."""
        tensors = found((args, kwargs), Tensor)
        if not tensors:
            return self.add_source(lambda _: func(*args, **kwargs))
        name = func.overloadpacket.__name__
        if len(tensors) > 1 or not name.endswith(("_", "_like")):
            raise UncapturableError(f"it calls {name}, whose random numbers depend on a tensor")
        layout, rest = Layout.of(args[0]), args[1:]
        drawn = self.add_source(lambda _: func(layout.zeros(), *rest, **kwargs))
        fills = name.endswith("_")
        return self._add_step(aten.copy_.default, (args[0], drawn), {}) if fills else drawn

    def _note_generator(self, generator: Generator) -> None:
        # The dispatcher may wrap one generator in several objects.
        if all(known._cdata != generator._cdata for known in self.generators):  # type: ignore[attr-defined]
            with self._pausing():
                self.generators[generator] = generator.get_state()

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._paused = was_paused


class _Guarding(TorchFunctionMode):
    """This sees the calls that never reach an operator, and turns each Number into a tensor."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise UncapturableError("it reads a tensor's values in Python")
        if func == _SET_DATA:
            raise UncapturableError("it assigns to a tensor's `data`, in place of using copy_")
        args, kwargs = replaced((args, kwargs or {}), Number, self._recorder.add_number)
        return func(*args, **kwargs)


def _refuse_reading(func: Any, args: tuple[Any, ...]) -> None:
    if torch.Tag.data_dependent_output in func.tags:
        raise UncapturableError("it reads a tensor's values in Python")
    if func is aten.index.Tensor:
        has_unknown_size = any(index.dtype in _MASKS for index in found(args[1], Tensor))
    else:
        has_unknown_size = torch.Tag.dynamic_output_shape in func.tags
    if has_unknown_size:
        raise UncapturableError("a tensor's size depends on another's values")


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return what two tensors have in common only if they are views of the very same values."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), Layout.of(tensor)


def default_generator(device: torch.device) -> Generator:
    """Return the generator from which torch draws on this device, if it is given none."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index or torch.cuda.current_device()]
    return torch.default_generator


def put_back(originals: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Give each tensor the values of its copy. One that has not changed may be read-only.

    The last goes first, since its copy may show what was done to an earlier view of its memory.
    """
    for tensor, original in reversed(originals):
        if not torch.equal(tensor, original):
            tensor.detach().copy_(original)

"""A recording is a tape, with all that is needed to tell whether it stands for a later call.

Besides its arguments, a function may carry state from call to call in Python: it counts, or binds
an attribute to a new tensor. Such slots become further inputs and outputs of the tape.
"""

import hashlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .errors import UncapturableError, place
from .numbers import Formula, Guard, Number, formula_of
from .recorder import Recorder, Source, memory_of
from .snapshot import Path, Snapshot, name_of
from .tape import Tape

Values = Mapping[str, Any]  # tensors and plain values, by name
Function = Callable[[Values], Values]
Program = Callable[[list[Tensor]], list[Tensor]]  # does what a tape does


def is_number(value: Any) -> TypeGuard[float]:
    """Tell whether a value may vary under one tape. A bool is taken for a switch, and may not."""
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Recording:
    """A call's `values` are its arguments, and then the contents of the `carried` slots."""

    tape: Tape  # whose inputs are the tensors among the values, then `kept`, then `sources`
    digest: str  # the same for any recording of the same work
    kept: list[Tensor]  # what the function holds itself, such as weights
    sources: list[Source]
    examples: list[Tensor]  # of the inputs that are not kept
    generators: list[torch.Generator]
    signature: list[Any]
    guards: list[Guard]
    state: Snapshot
    carried: list[Path]
    results: list[str]
    trained: list[Tensor]  # whose gradients a replay leaves in `grad`
    formulas: list[Formula | None]  # of the results, slots and gradients; None for a tensor

    def suits(self, state: Snapshot) -> bool:
        """Tell whether all in Python that the function does not carry is as it was."""
        changed = set(self.state.differences(state))
        return changed.issubset(self.carried) and all(path in state.slots for path in self.carried)

    def holds_for(self, arguments: Values, state: Snapshot) -> bool:
        """Tell whether a call, in a state that `suits`, would do what was recorded."""
        values = _values(arguments, state, self.carried)
        if _signature(arguments, values) != self.signature:
            return False
        numbers = list(filter(is_number, values))
        return all(guard.formula(numbers) == guard.value for guard in self.guards)

    def inputs(self, values: Sequence[Any]) -> list[Tensor]:
        """Return the tape's inputs for a call."""
        numbers = list(filter(is_number, values))
        given = [each.contiguous() for each in values if isinstance(each, Tensor)]
        return [*given, *self.kept, *(source(numbers) for source in self.sources)]

    def replay(self, program: Program, arguments: Values, state: Snapshot) -> dict[str, Any]:
        """Have the same effect as a call of the function, and return what it would."""
        values = _values(arguments, state, self.carried)
        tensors = iter(program(self.inputs(values)))
        numbers = list(filter(is_number, values))
        outputs = iter([next(tensors) if f is None else f(numbers) for f in self.formulas])
        results = {name: next(outputs) for name in self.results}
        for path in self.carried:
            state.write(path, next(outputs))
        for tensor in self.trained:
            tensor.grad = next(outputs)
        return results


def record(
    function: Function,
    owner: object,
    arguments: Values,
    device: torch.device,
    carried: Sequence[Path] = (),
) -> Recording:
    """Rehearse a call, and leave everything as it was. `owner` holds the function's state."""
    state = Snapshot(owner, restorable=True)
    carried = [path for path in state.values if path in carried]  # in one order, for the digest
    values = _values(arguments, state, carried)
    recorder = Recorder(device, list(filter(is_number, values)))
    stand_ins = _stand_ins(values, recorder.guards)
    given = [recorder.ref(each) for each in stand_ins if isinstance(each, Tensor)]
    try:
        for path, value in zip(carried, stand_ins[len(arguments) :], strict=True):
            state.write(path, value)
        before = Snapshot(owner)
        with recorder.rehearsing():
            results = _call(function, dict(zip(arguments, stand_ins, strict=False)))
        after = Snapshot(owner)
        more = [path for path in before.differences(after) if path not in carried]
        _check_effects(before, after, more, recorder)
        outputs = [*results.values(), *map(after.read, carried)]
        # Storing the gradients takes time, and only a user's code might read them in a later call.
        trained = [each for each, old in before.gradients if each.grad is not old]
        trained = trained if before.names_gradients else []
        outputs += [each.grad for each in trained]
    finally:
        state.restore()
    if more:
        return record(function, owner, arguments, device, [*carried, *more])

    returned = [recorder.ref(each) for each in outputs if isinstance(each, Tensor)]
    kept = {ref: tensor for ref, tensor in recorder.given.items() if ref not in given}
    tape = recorder.tape([*given, *kept, *recorder.sources], returned)
    return Recording(
        tape=tape,
        digest=hashlib.sha256(tape.text().encode() + recorder.constants.digest()).hexdigest(),
        kept=list(kept.values()),
        sources=list(recorder.sources.values()),
        examples=[*(recorder.given[ref] for ref in given), *recorder.made_by_sources],
        generators=list(recorder.generators),
        signature=_signature(arguments, values),
        guards=list(recorder.guards),
        state=state,
        carried=list(carried),
        results=list(results),
        trained=trained,
        formulas=[None if isinstance(each, Tensor) else formula_of(each) for each in outputs],
    )


def _values(arguments: Values, state: Snapshot, carried: Sequence[Path]) -> list[Any]:
    return [*arguments.values(), *map(state.read, carried)]


def _signature(arguments: Values, values: Sequence[Any]) -> list[Any]:
    def kind(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype
        return type(value) if is_number(value) else value

    return [*arguments, *map(kind, values)]


def _stand_ins(values: Sequence[Any], guards: list[Guard]) -> list[Any]:
    """Tensors are copied, since two that are the same in this call need not be in the next."""
    stand_ins = []
    numbers = 0
    for value in values:
        if isinstance(value, Tensor):
            value = value.detach().clone(memory_format=torch.contiguous_format)
        elif is_number(value):
            value = Number(value, lambda given, index=numbers: given[index], guards)  # type: ignore[misc]
            numbers += 1
        stand_ins.append(value)
    return stand_ins


def _call(function: Function, arguments: Values) -> Values:
    try:
        return function(arguments)
    except Exception as error:  # a true fault will show again in the eager call
        where = place(traceback.extract_tb(error.__traceback__))
        if isinstance(error, UncapturableError):
            raise UncapturableError(f"{error}{where}") from error
        raise UncapturableError(f"recording it raised {type(error).__name__}{where}") from error


def _check_effects(
    before: Snapshot, after: Snapshot, changed: Sequence[Path], recorder: Recorder
) -> None:
    """Refuse what a call does in Python, unless a replay can do it too."""
    for path, state in before.draws.items():
        if after.draws.get(path) != state:
            raise UncapturableError(f"it draws from {name_of(path)}, and not from torch")
    for path in changed:
        old, new = before.values.get(path), after.values.get(path)
        if old is None or new is None or path not in before.slots:
            raise UncapturableError(f"it changes {name_of(path)}")
        value = after.read(path)
        if isinstance(value, torch.nn.Parameter):
            raise UncapturableError(f"it replaces the parameter {name_of(path)}")
        if not (is_number(value) or isinstance(value, Tensor)):
            raise UncapturableError(f"it changes {name_of(path)}, which is no number or tensor")
    read = {memory_of(tensor) for tensor in recorder.given.values()}
    for tensor, old in before.gradients:
        is_unused = tensor.grad is not old and not recorder.has_written(tensor)
        if is_unused or (old is not None and memory_of(old) in read):
            raise UncapturableError("it keeps gradients from one call to the next")

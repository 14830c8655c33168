"""A captured function decides, call by call, whether to record, to check, to replay or to run."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from .comparison import compare
from .compilation import Compilation
from .cuda_graph import CudaGraph
from .errors import UncapturableError
from .fastest import Fastest, without_shortcuts
from .recording import Function, Program, Recording, Values, is_number, record
from .snapshot import Path, Snapshot

Mode = Literal["auto", "always", "never"]

_log = logging.getLogger(__name__)

_FIRST_CALL = 3  # by then optimizers have their state, and caches are filled
_MISSES_TO_RECORD = 3  # so a rare branch, such as a target's sync, just runs eagerly
_MISS_FORGIVEN = 0.25  # by each call that fits a variant
_MOST_VARIANTS = 4
_CALLS_TO_PAY = 256  # for the recording and the checks of a variant
_MOST_BRIEF_RECORDINGS = 8  # in a row
_CHECKS_TO_PASS = 2
_CHECKS_TO_FAIL = 4  # a tie that rounding breaks the other way fails one now and then
_REPLAYS_BETWEEN_AUDITS = 10_000

# These are for a CPU, where compiling takes half a minute.
_FIRST_CALL_ON_A_CPU = 128  # so that a tiny run is spared the recording
_CALLS_BETWEEN_LOOKS = 32
_MOST_STEPS = 1_000  # of a tape; compiling a longer one would take minutes
_SECONDS_BEFORE, _SECONDS_LEFT = 5, 60  # of a run that is worth it
_CALLS_BEFORE, _CALLS_LEFT = 1_000, 15_000  # the same, for one that must be repeatable
_REPEATABLE_SWITCH = 5_000


@dataclass
class _Variant:
    """A variant is one path through the function, such as that of one phase."""

    recording: Recording
    fastest: Fastest
    recorded_at: int
    compilation: Compilation | None = None
    program: Program | None = None
    passed: int = 0
    failed: int = 0
    replays: int = 0


class Captured:
    """This stands for a function from named tensors and numbers to others.

    It has the function's effects and results, up to rounding. Whenever that is in doubt, it calls
    the function itself, and logs a warning if that is for good. `owner` is the object from which
    all the function's state can be reached.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        owner: object,
        device: torch.device,
        mode: Mode = "auto",
        repeatable: bool = False,
    ) -> None:
        """If it must be `repeatable`, nothing depends on a clock or on what the cache holds."""
        self.replays = 0
        self._name = name
        self._function = function
        self._owner = owner
        self._device = device
        self._repeatable = repeatable
        self._is_patient = device.type == "cpu" and mode == "auto"
        self._is_timed = device.type == "cpu" and not repeatable
        self._eager_ways = Fastest(self._is_timed)
        self._variants: deque[_Variant] = deque(maxlen=_MOST_VARIANTS)
        self._state: Snapshot | None = None  # which holds for as long as only replays run
        self._suiting: list[_Variant] = []
        self._calls = 0
        self._next_look: float = _FIRST_CALL_ON_A_CPU if self._is_patient else _FIRST_CALL
        if mode == "never":
            self._next_look = math.inf
        self._misses: float = _MISSES_TO_RECORD - 1
        self._brief_recordings = 0
        self._start: tuple[float, float] | None = None  # the clock, and the progress
        self._is_worth_compiling = not self._is_patient

    def __call__(self, arguments: Values, progress: float) -> Values:
        """Call the function, at this fraction of the run."""
        self._calls += 1
        self._start = self._start or (time.monotonic(), progress)
        eager = partial(self._eager, arguments)
        if self._calls < self._next_look:
            return eager()
        try:
            found = self._find_ready(arguments, progress)
        except Exception as error:
            self._give_up(error)
            found = None
        if found is None:
            return eager()
        variant, state = found
        if variant.passed < _CHECKS_TO_PASS:
            return self._check(variant, arguments)
        return variant.fastest(partial(self._replay, variant, arguments, state), eager)

    def disturb(self) -> None:
        """Note that other code has run, which may have changed the owner."""
        self._state = None
        self._suiting = []

    def _eager(self, arguments: Values) -> Values:
        self.disturb()
        return self._eager_ways(partial(self._function, arguments), partial(self._plain, arguments))

    def _plain(self, arguments: Values) -> Values:
        with without_shortcuts():
            return self._function(arguments)

    def _replay(self, variant: _Variant, arguments: Values, state: Snapshot) -> Values:
        assert variant.program
        self.replays += 1
        variant.replays += 1
        if len(self._suiting) > 1:
            changed = set(variant.recording.carried)
            self._suiting = [v for v in self._suiting if changed.issubset(v.recording.carried)]
        return variant.recording.replay(variant.program, arguments, state)

    def _find_ready(self, arguments: Values, progress: float) -> tuple[_Variant, Snapshot] | None:
        """Return the variant for this call if it has a program, and the state that it runs in."""
        if self._is_patient and self._repeatable and not self._is_worth_it(progress):
            self._look_later()
            return None
        if self._state is None:
            self._state = Snapshot(self._owner)
            self._suiting = [each for each in self._variants if each.recording.suits(self._state)]
        state = self._state
        holding = (each for each in self._suiting if each.recording.holds_for(arguments, state))
        variant = next(holding, None) or self._after_a_miss(arguments)
        if variant is None:
            return None
        self._misses = max(self._misses - _MISS_FORGIVEN, 0)
        if self._calls >= variant.recorded_at + _CALLS_TO_PAY:
            self._brief_recordings = 0
        variant.program = variant.program or self._build(variant, progress)
        if variant.program is None:
            self._look_later()
            return None
        if variant.passed < _CHECKS_TO_PASS or variant.replays >= _REPLAYS_BETWEEN_AUDITS:
            # This catches a constant that came from something unwatched, such as a clock.
            variant.replays = 0
            again = self._record(arguments, variant.recording.carried)
            if again.digest != variant.recording.digest:
                raise UncapturableError("its operators or constants differ from call to call")
        return variant, state

    def _after_a_miss(self, arguments: Values) -> _Variant | None:
        """Record a new variant, if calls that fit none have become common."""
        assert self._state
        self._misses += 1
        if self._misses < _MISSES_TO_RECORD:
            return None
        self._misses = 0
        self._brief_recordings += 1
        if self._brief_recordings > _MOST_BRIEF_RECORDINGS:
            raise UncapturableError(
                "no graph fits for long: it keeps changing shapes, replacing modules, or needing "
                "the exact value of a changing number"
            )
        # A number that another branch changes, such as a count of syncs, becomes an input too.
        state = self._state
        changed = self._variants[0].recording.state.differences(state) if self._variants else []
        numbers = [path for path in changed if path in state.slots and is_number(state.read(path))]
        recording = self._record(arguments, numbers)
        variant = _Variant(recording, Fastest(self._is_timed and self._is_patient), self._calls)
        for other in self._variants:
            if other.recording.digest == recording.digest:
                variant.compilation = other.compilation
        self._variants.appendleft(variant)
        self._suiting.append(variant)
        return variant

    def _record(self, arguments: Values, carried: Sequence[Path]) -> Recording:
        with without_shortcuts():
            return record(self._function, self._owner, arguments, self._device, carried)

    def _build(self, variant: _Variant, progress: float) -> Program | None:
        if self._device.type == "cuda":
            return CudaGraph(variant.recording, self._device)
        if not self._is_patient:
            may_start = wait = True
        elif len(variant.recording.tape.steps) > _MOST_STEPS:
            self._next_look = self._calls + 100 * _CALLS_BETWEEN_LOOKS  # another phase may differ
            return None
        else:
            may_start = self._is_worth_it(progress)
            wait = self._repeatable and self._calls >= _REPEATABLE_SWITCH
        variant.compilation = variant.compilation or Compilation(variant.recording)
        program = variant.compilation.program(may_start, wait)
        return None if self._repeatable and not wait else program

    def _is_worth_it(self, progress: float) -> bool:
        """Tell whether the run will go on for long enough to gain by compiling."""
        assert self._start
        began, first = self._start
        if self._repeatable:
            spent, before, left = float(self._calls), _CALLS_BEFORE, _CALLS_LEFT
        else:
            spent, before, left = time.monotonic() - began, _SECONDS_BEFORE, _SECONDS_LEFT
        if spent >= before and spent * (1 - progress) >= left * (progress - first):
            self._is_worth_compiling = True
        return self._is_worth_compiling

    def _look_later(self) -> None:
        self._next_look = max(self._next_look, self._calls + _CALLS_BETWEEN_LOOKS)

    def _check(self, variant: _Variant, arguments: Values) -> Values:
        assert variant.program
        self.disturb()
        eager = partial(self._plain, arguments)
        results, agree = compare(variant.recording, variant.program, eager, arguments, self._owner)
        variant.passed += agree
        variant.failed += not agree
        if variant.failed == _CHECKS_TO_FAIL:
            self._give_up(UncapturableError("its replays differ from eager calls"))
        return results

    def _give_up(self, error: Exception) -> None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        _log.warning("%s runs eagerly, and not as one graph: %s", self._name, lines[0])
        self._next_look = math.inf
        self._variants.clear()
        self.disturb()

"""A captured function decides, call by call, whether to record, to check, to replay or to run."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from .comparison import compare
from .compilation import Compilation
from .cuda_graph import CudaGraph
from .errors import UncapturableError
from .fastest import Fastest, without_shortcuts
from .recording import Function, Program, Recording, Values, record
from .snapshot import Snapshot

Mode = Literal["auto", "always", "never"]

_log = logging.getLogger(__name__)

_FIRST_CALL = 3  # by then optimizers have their state, and caches are filled
_MISSES_TO_RECORD = 3  # in a row; a rare branch, such as a target's sync, just runs eagerly
_MOST_VARIANTS = 4
_MOST_IDLE_RECORDINGS = 8  # in a row, none of which came to be trusted
_CHECKS_TO_PASS = 2
_CHECKS_TO_FAIL = 4  # a tie that rounding breaks the other way fails one now and then
_REPLAYS_BETWEEN_AUDITS = 10_000

# These are for a CPU, where compiling takes half a minute.
_FIRST_CALL_ON_A_CPU = 128  # by then running means have settled on their step size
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
        self._current: tuple[_Variant, Snapshot] | None = None  # known to suit the present state
        self._calls = 0
        self._next_look: float = _FIRST_CALL_ON_A_CPU if self._is_patient else _FIRST_CALL
        if mode == "never":
            self._next_look = math.inf
        self._misses = _MISSES_TO_RECORD - 1
        self._idle_recordings = 0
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
        self._current = None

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
        return variant.recording.replay(variant.program, arguments, state)

    def _find_ready(self, arguments: Values, progress: float) -> tuple[_Variant, Snapshot] | None:
        """Return the variant for this call if it has a program, and the state that it runs in."""
        if self._is_patient and self._repeatable and not self._is_worth_it(progress):
            self._look_later()
            return None
        if not (
            self._current and self._current[0].recording.holds_for(arguments, self._current[1])
        ):
            self._current = self._find(arguments)
        if self._current is None:
            return None
        self._misses = 0
        variant, _ = self._current
        variant.program = variant.program or self._build(variant, progress)
        if variant.program is None:
            self._look_later()
            return None
        if variant.passed < _CHECKS_TO_PASS or variant.replays >= _REPLAYS_BETWEEN_AUDITS:
            # This catches a constant that came from something unwatched, such as a clock.
            variant.replays = 0
            again = self._record(arguments, variant.recording)
            if again.digest != variant.recording.digest:
                raise UncapturableError("its operators or constants differ from call to call")
        return self._current

    def _find(self, arguments: Values) -> tuple[_Variant, Snapshot] | None:
        state = Snapshot(self._owner)
        for variant in self._variants:
            if variant.recording.suits(state) and variant.recording.holds_for(arguments, state):
                return variant, state
        self._misses += 1
        if self._misses < _MISSES_TO_RECORD:
            return None
        self._idle_recordings += 1
        if self._idle_recordings > _MOST_IDLE_RECORDINGS:
            raise UncapturableError(
                "its shapes or branches keep changing, or it needs the exact value of a changing "
                "number, as the math module does; playfield.recomputed can wrap that"
            )
        recording = self._record(arguments)
        variant = _Variant(recording, Fastest(self._is_timed and self._is_patient))
        for other in self._variants:
            if other.recording.digest == recording.digest:
                variant.compilation = other.compilation
        self._variants.appendleft(variant)
        return variant, state

    def _record(self, arguments: Values, like: Recording | None = None) -> Recording:
        with without_shortcuts():
            carried = like.carried if like else ()
            return record(self._function, self._owner, arguments, self._device, carried)

    def _build(self, variant: _Variant, progress: float) -> Program | None:
        if self._device.type == "cuda":
            return CudaGraph(variant.recording, self._device)
        if not self._is_patient:
            may_start = wait = True
        elif len(variant.recording.tape.steps) > _MOST_STEPS:
            self._next_look = self._calls + 100 * _CALLS_BETWEEN_LOOKS  # another phase may differ
            self._idle_recordings = 0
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
        if variant.passed == _CHECKS_TO_PASS:
            self._idle_recordings = 0
        if variant.failed == _CHECKS_TO_FAIL:
            self._give_up(UncapturableError("its replays differ from eager calls"))
        return results

    def _give_up(self, error: Exception) -> None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        _log.warning("%s runs eagerly, and not as one graph: %s", self._name, lines[0])
        self._next_look = math.inf
        self._variants.clear()
        self._current = None

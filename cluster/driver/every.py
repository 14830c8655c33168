"""The driver does some things at intervals of training time."""


class Every:
    """This fires once in each period of a value that rises in jumps, without drifting."""

    def __init__(self, period: float, start: float) -> None:
        self._period = period
        self._count = start // period

    def __call__(self, value: float) -> bool:
        """Tell whether a new period has begun since the last call."""
        before = self._count
        self._count = value // self._period
        return self._count > before

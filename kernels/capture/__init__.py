"""A function of tensors is recorded once, and then replayed without its Python.

Read captured, recording and recorder, in that order.
"""

from .captured import Captured, Mode
from .fastest import may_take_shortcuts
from .numbers import recomputed
from .recorder import drawn, is_recording, varying
from .recording import Values

__all__ = [
    "Captured",
    "Mode",
    "Values",
    "drawn",
    "is_recording",
    "may_take_shortcuts",
    "recomputed",
    "varying",
]

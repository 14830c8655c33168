"""A window shows episodes as they are played.

It is a process of its own, since an env that draws with pygame ends all of pygame when it closes.
The pipe to it also holds the episodes to its speed.
"""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np

from playfield.actors.video import window_process
from playfield.replay.common.errors import InputError


class Window:
    """The window takes pictures until the user closes it, which `is_open` then shows."""

    def __init__(self, title: str) -> None:
        if not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
            raise InputError("--watch needs a display; without one, use --video")
        self._process = subprocess.Popen(
            [sys.executable, "-P", window_process.__file__, title],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is ours to act on
            env=os.environ | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"},
        )
        assert self._process.stdin and self._process.stdout
        self._pipe = self._process.stdin
        self.is_open = True
        if problem := self._process.stdout.readline().decode().strip():
            self.close()
            raise InputError(f"cannot open a window: {problem}")

    def show(self, picture: np.ndarray) -> None:
        """Draw a picture, (H, W, 3) uint8. Once the window has been closed, this does nothing."""
        try:
            self._pipe.write(window_process.SIZE.pack(*picture.shape[:2]) + picture.tobytes())
            self._pipe.flush()
        except BrokenPipeError:
            self.is_open = False

    def close(self) -> None:
        """Close the window once it has drawn all that it was given."""
        with suppress(BrokenPipeError):
            self._process.communicate()

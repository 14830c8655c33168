"""A window that shows games as they are played.

It is a process of its own, since an env that draws with pygame ends all of pygame when it closes.
The pipe to it also holds the games to its speed.
"""

import os
import struct
import subprocess
import sys
from contextlib import suppress

import numpy as np

from replay.errors import InputError

_SIZE = struct.Struct("II")
_FRAMES_PER_SECOND, _MIN_HEIGHT = 30, 480


class Window:
    def __init__(self, title: str) -> None:
        if not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
            raise InputError("--watch needs a display; without one, use --video")
        program = f"import sys; sys.path[:] = {sys.path!r}; from actors.window import _run; _run()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, title],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is ours to act on
            env=os.environ | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"},
        )
        assert self._process.stdin and self._process.stdout
        self._pipe, self.is_open = self._process.stdin, True
        if problem := self._process.stdout.readline().decode().strip():
            self.close()
            raise InputError(f"cannot open a window: {problem}")

    def show(self, picture: np.ndarray) -> None:
        """(H, W, 3) uint8. Once the user has closed the window, this does nothing."""
        try:
            self._pipe.write(_SIZE.pack(*picture.shape[:2]) + picture.tobytes())
            self._pipe.flush()
        except BrokenPipeError:
            self.is_open = False

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._process.communicate()


def _run() -> None:
    import pygame

    try:
        pygame.display.init()
    except pygame.error as error:
        return print(error)
    print(flush=True)
    pygame.display.set_caption(sys.argv[1])
    clock, source = pygame.time.Clock(), sys.stdin.buffer
    while (size := source.read(_SIZE.size)) and not pygame.event.get(pygame.QUIT):
        height, width = _SIZE.unpack(size)
        if len(pixels := source.read(height * width * 3)) < height * width * 3:
            return
        picture = pygame.image.frombuffer(pixels, (width, height), "RGB")
        picture = pygame.transform.scale_by(picture, -(-_MIN_HEIGHT // height))
        surface = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        surface.blit(picture)
        pygame.display.flip()
        pygame.event.clear(pump=False)
        clock.tick(_FRAMES_PER_SECOND)

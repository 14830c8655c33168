"""An MP4 of one game."""

import tempfile
from collections.abc import Generator
from pathlib import Path

import numpy as np

from actors.interfaces import Envs

FRAMES_PER_SECOND = 30
_MIN_HEIGHT = 400  # players blur small pictures when they enlarge them


class Film:
    """Encodes as it goes, so a long game takes little memory. A game that cannot be filmed is
    still played: `problem` then says why."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="playfield-video-")
        self._path = Path(self._folder.name) / "game.mp4"
        self._writer: Generator[None, np.ndarray | None, None] | None = None
        self.problem: str | None = None

    def shoot(self, envs: Envs) -> None:
        if self.problem:
            return
        try:
            import imageio_ffmpeg

            screen = envs.render()
        except Exception as error:  # a missing library, or the env's own rendering
            self.problem = str(error)
            return
        if self._writer is None:
            height, width, _ = screen.shape
            zoom = -(-_MIN_HEIGHT // height)
            even = [side * zoom + side * zoom % 2 for side in (width, height)]  # H.264 needs it
            enlarge = f"scale={even[0]}:{even[1]}:flags=neighbor"
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path),
                (width, height),
                fps=FRAMES_PER_SECOND,
                macro_block_size=1,
                ffmpeg_log_level="error",
                output_params=["-vf", enlarge, "-preset", "veryfast"],
            )
            self._writer.send(None)
        self._writer.send(np.ascontiguousarray(screen))

    def finish(self) -> bytes | None:
        """The file's contents, since the run folder may be on another machine."""
        with self._folder:
            if self._writer is None:
                return None
            self._writer.close()
            return self._path.read_bytes()

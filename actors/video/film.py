"""One episode, or several side by side, is encoded as an MP4."""

import math
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

Writer = Generator[None, np.ndarray | None, None]
FRAMES_PER_SECOND = 30
_MIN_HEIGHT = 400  # players blur small pictures when they enlarge them


class Film:
    """A film is encoded as it goes, so a long episode takes little memory.

    An episode that cannot be filmed is still played, and `problem` then says why.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="playfield-video-")
        self._path = Path(self._folder.name) / "game.mp4"
        self._writer: Writer | None = None
        self.problem: str | None = None

    def shoot(self, draw: Callable[[], np.ndarray]) -> None:
        """Add the picture that `draw` returns, unless there has been a problem."""
        if self.problem:
            return
        with self.noting_problems():
            screen = draw()
            if self._writer is None:
                self._size = screen.shape[:2]
                self._writer = self._open(*self._size)
            if screen.shape[:2] != self._size:  # a video has one size
                import cv2

                screen = cv2.resize(screen, self._size[::-1], interpolation=cv2.INTER_NEAREST)
            self._writer.send(np.ascontiguousarray(screen))

    def _open(self, height: int, width: int) -> Writer:
        import imageio_ffmpeg

        zoom = math.ceil(_MIN_HEIGHT / height)
        enlarge = f"scale={_even(width * zoom)}:{_even(height * zoom)}:flags=neighbor"
        writer: Writer = imageio_ffmpeg.write_frames(
            str(self._path),
            (width, height),
            fps=FRAMES_PER_SECOND,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", enlarge, "-preset", "veryfast"],
        )
        writer.send(None)
        return writer

    def finish(self) -> bytes | None:
        """Return the file's contents, since the run folder may be on another machine."""
        with self._folder, self.noting_problems():
            if self._writer is not None:
                self._writer.close()
                return None if self.problem else self._path.read_bytes()
        return None

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Keep a failure inside as the film's `problem`, and go on."""
        try:
            yield
        except (Exception, SystemExit) as error:  # the env's own rendering, or ffmpeg
            self.problem = str(error).strip().partition("\n")[0] or type(error).__name__


def _even(side: int) -> int:
    """Round a side up to an even number, which H.264 needs."""
    return side + side % 2


def as_picture(rendering: Any) -> np.ndarray:
    """Turn an image of any layout and type of number into (H, W, 3) uint8."""
    image = np.asarray(rendering)
    if image.ndim == 4:  # of several, the newest is shown
        image = image[-1]
    image = np.atleast_3d(image)
    if image.shape[2] > 4:
        image = np.moveaxis(image, 0, 2)
    image = image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, 2)
    if image.dtype == np.uint8:
        return image
    values = np.nan_to_num(image.astype(np.float32))
    low = min(values.min(), 0)
    high = values.max()
    # Pictures run from 0 to 1 or to 255, and may overshoot a little. Any other range is stretched.
    if high < 1.5:
        full = 1
    elif high < 256 and low == 0:
        full = 255
    else:
        full = high
    return np.asarray((values - low) * (255 / (full - low))).round().clip(0, 255).astype(np.uint8)


def titled(screen: np.ndarray, title: str) -> np.ndarray:
    """Return the screen with a line of text above it, and a margin at each side."""
    import cv2

    picture = np.pad(screen, ((16, 0), (2, 2), (0, 0)), constant_values=64)
    cv2.putText(picture, title, (4, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
    return picture

"""Each ViZDoom process has a folder of its own, and cannot hang or outlive its owner."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import vizdoom

from playfield.actors.envs.interfaces import EpisodeLostError

FROZEN_SECONDS = 20
_PROGRAM = Path(vizdoom.__file__).with_name("vizdoom")
_DEATHS = (
    vizdoom.ViZDoomErrorException,
    vizdoom.ViZDoomUnexpectedExitException,
    vizdoom.ViZDoomIsNotRunningException,
    vizdoom.SharedMemoryException,
    vizdoom.MessageQueueException,
)

# Reads the engine's id, and tidies up when its input closes, which the kernel does even for an
# owner that was killed. It detaches because Ray kills the direct children of a worker that it ends.
_JANITOR = """exec 3<&0; (
while read -r line <&3; do id=$line; done
for process in /proc/[0-9]*; do
    [ "$process/cwd" -ef "$1" ] && [ "$process/exe" -ef "$2" ] && kill -9 "${process#/proc/}"
done
rm -rf -- "$1" "/dev/shm/ViZDoomSM$id" "/dev/shm/ViZDoomMQCtr$id" "/dev/shm/ViZDoomMQDoom$id"
) &"""


class Engine:
    """An engine is one ViZDoom process.

    Its `game` may be called only inside `watched`. Once that has raised, only `close` is left.
    """

    def __init__(self, game: vizdoom.DoomGame) -> None:
        self.game = game
        game.set_vizdoom_path(str(_PROGRAM))
        self.folder = Path(tempfile.mkdtemp(prefix="playfield-doom-"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, "doom-janitor", self.folder, _PROGRAM],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._janitor.wait()
        self._calling = False
        self._silence = 0  # seconds that the current call has taken
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._watchdog.start()

    def start(self, files: Mapping[str, bytes]) -> None:
        """Start the engine in its folder, with these files in it."""
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
        # The engine inherits the folder, the log, and deafness to the terminal's Ctrl-C.
        stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        try:
            log = (self.folder / "log").open("w")
            with log, self.watched(), chdir(self.folder), output_to(log):
                self.game.init()
            # Both sides have mapped these by now, so their names can go.
            for path in Path("/dev/shm").glob(f"ViZDoom*{self.game.get_instance_id()}"):
                path.unlink(missing_ok=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise EpisodeLostError if the engine dies or freezes during the calls inside."""
        self._calling = True
        self._silence = 0
        try:
            yield
        except _DEATHS as error:
            froze = self._silence >= FROZEN_SECONDS
            said = self.log().strip().partition("\n")[0]
            cause = "froze" if froze else f"crashed: {said or error}"
            raise EpisodeLostError(f"the ViZDoom engine {cause}") from error
        finally:
            self._calling = False

    def log(self) -> str:
        """Return what the engine has printed."""
        with suppress(OSError):
            return (self.folder / "log").read_text(errors="replace")
        return ""

    def _watch(self) -> None:
        """Tell the janitor the engine's id, and close its input if the engine freezes."""
        janitor = self._janitor.stdin
        assert janitor is not None
        with janitor:
            # ViZDoom draws the id as it starts, and the owner may be killed before that returns.
            while not self._closed.wait(0.002):
                with suppress(vizdoom.ViZDoomIsNotRunningException):
                    janitor.write(f"{self.game.get_instance_id()}\n".encode())
                    break
            # Counting, unlike a clock, is not misled by a suspended process.
            while not self._closed.wait(1) and self._silence < FROZEN_SECONDS:
                if self._calling:
                    self._silence += 1
        # An engine that died holding the lock of its queue leaves the call stuck in C++ for good.
        if not self._closed.wait(FROZEN_SECONDS) and self._calling:
            os.write(2, b"error: a ViZDoom engine died and left this process stuck\n")
            os._exit(1)

    def close(self) -> None:
        """End the engine, and wait until its folder and its shared memory are gone."""
        with suppress(EpisodeLostError), self.watched():
            self.game.close()
        self._closed.set()
        self._watchdog.join()
        assert self._janitor.stdout is not None
        with self._janitor.stdout as until_tidy:
            until_tidy.read()


@contextmanager
def output_to(file: IO[Any]) -> Iterator[None]:
    """Send what C++ code and new processes print to a file."""
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        for number in saved:
            os.dup2(file.fileno(), number)
        yield
    finally:
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)

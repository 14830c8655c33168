"""The command line chooses a command, and turns its errors into one line and an exit code."""

import multiprocessing
import os
import shlex
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from playfield.cluster.backends.backend import spin_briefly
from playfield.cluster.backends.host_process import collect_garbage_lazily
from playfield.cluster.backends.signals import Interrupted, unwinding_on_signals
from playfield.cluster.cli.commands import COMMANDS, INTERNAL_COMMANDS
from playfield.cluster.cli.commands.train import train
from playfield.cluster.cli.parser import TRACEBACK, TRUST
from playfield.cluster.program import program, started_by
from playfield.replay.common import trust
from playfield.replay.common.errors import (
    InputError,
    PlayfieldError,
    PluginError,
    describe,
    unknown,
)
from playfield.replay.common.text import for_others, printable, without_secrets

EXIT_SECONDS = 10


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    spin_briefly()
    try:
        command = shlex.join([*program(), *map(for_others, argv)])
        with unwinding_on_signals(), trust.trusting(TRUST in argv), started_by(command):
            return _run_command(argv)
    except Exception as error:
        _report(error, with_traceback=TRACEBACK in argv or sys.flags.dev_mode)
        return error.exit_code if isinstance(error, PlayfieldError) else 1
    except KeyboardInterrupt as stop:
        if not isinstance(stop, Interrupted):  # which has been saved, and has said so
            _last_words("Stopped.")
        return 128 + int(stop.args[0] if stop.args else signal.SIGINT)
    finally:
        _drop_unwritable_output()


def run_and_exit() -> NoReturn:
    """Run the command and end the process. Python waits at exit for every thread and process, and
    an env may have left some behind."""
    collect_garbage_lazily()
    code = main()
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    sys.exit(code)


def _run_command(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        return train(argv)
    commands = COMMANDS | INTERNAL_COMMANDS
    if argv[0] not in commands:
        if argv[0] == "train":
            raise InputError("training needs no command; leave out `train`")
        raise unknown("command", argv[0], COMMANDS)
    return commands[argv[0]](argv[1:])


def _report(error: Exception, with_traceback: bool) -> None:
    line = " ".join(describe(error).split())
    if with_traceback:
        for each in without_secrets("".join(traceback.format_exception(error))).splitlines():
            _last_words(each)
    elif isinstance(error, PluginError):
        line += f"; {TRACEBACK} shows more"
    _last_words(f"error: {line}")


def _last_words(line: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(printable(line), file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Python would otherwise try again as it exits, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

"""Each command reads its flags and calls a task. Slow imports wait until the flags are checked."""

from collections.abc import Callable

from playfield.cluster.cli.commands.data import export_data, import_data, inspect
from playfield.cluster.cli.commands.doctor import doctor
from playfield.cluster.cli.commands.report import report
from playfield.cluster.cli.commands.saved_run import evaluate, record, resume

Command = Callable[[list[str]], int]


def _trial(argv: list[str]) -> int:
    from playfield.cluster.grid.trial import run_trial

    return run_trial()


COMMANDS: dict[str, Command] = {
    "resume": resume,
    "eval": evaluate,
    "record": record,
    "inspect": inspect,
    "import": import_data,
    "export": export_data,
    "report": report,
    "doctor": doctor,
}
INTERNAL_COMMANDS: dict[str, Command] = {"grid-trial": _trial}

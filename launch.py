"""Playfield trains game-playing agents from pixels, on Ray."""

import argparse
import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

if __name__ == "__main__":
    # This folder is the package, whatever the clone is called. Python has put it on the path,
    # where its folders would hide other modules named `kernels` or `replay`.
    root = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if folder != str(root)]
    spec = importlib.util.spec_from_file_location("playfield", root / "__init__.py")
    assert spec and spec.loader
    sys.modules["playfield"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["playfield"])

from playfield.actors.settings import Mark
from playfield.cluster.backends.signals import unwinding_on_signals
from playfield.learners.core.config.build import build_config, left_to_the_env, read_file
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import ALGORITHMS
from playfield.replay.common import trust
from playfield.replay.common.errors import InputError, PlayfieldError, describe, unknown
from playfield.replay.common.text import printable

GRID_SETTINGS = ("env", "seed")
TRUST = "--trust"
EXIT_SECONDS = 10


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str | None = None) -> None:
        program = f"{Path(sys.argv[0]).name} {command}".strip()
        super().__init__(program, description=description, epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def read(self, argv: list[str]) -> dict[str, Any]:
        known, rest = self.parse_known_args(argv)
        if rest and rest[0].startswith("-"):
            raise unknown("flag", rest[0].partition("=")[0], self._option_string_actions)
        if rest:
            raise InputError(f"unexpected argument {rest[0]!r}")
        return {name: value for name, value in vars(known).items() if name != "trust"}

    def add_trust(self) -> None:
        """`main` acts on this flag, since it holds for all that the command opens."""
        self.add_argument(
            TRUST,
            action="store_true",
            help="Let a run, dataset or .cfg that is not your own run the code, join the host and "
            "use the paths that it names. It is needed once for each.",
        )

    def add_settings(
        self, config_type: type[Config], names: Iterable[str], several: Iterable[str] = ()
    ) -> None:
        """A flag for each field, grouped by the class that declares it. Values stay text."""
        groups: dict[type, Any] = {}
        for name in names:
            if not (field := config_type.model_fields.get(name)) or name in config_type.marked(
                Mark.INTERNAL
            ):
                continue
            owner = next(c for c in config_type.mro() if name in vars(c).get("__annotations__", ()))
            if owner not in groups:
                groups[owner] = self.add_argument_group(owner.__doc__)
            default = "" if field.is_required() or field.default is None else f" [{field.default}]"
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            flag, text = name.replace("_", "-"), f"{field.description}{default}"
            if field.annotation in (bool, bool | None):
                # `--flag false` works too, except where the word after it could be RUN.
                on: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"}
                on = {"action": "store_true"} if self._get_positional_actions() else on
                groups[owner].add_argument(f"--{flag}", help=text, **on, **options)
                groups[owner].add_argument(
                    f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **options
                )
            else:
                options |= {"nargs": "+"} if name in several else {}
                groups[owner].add_argument(f"--{flag}", metavar="X", help=text, **options)

    def add_each_algorithms(self, settings: Callable[[type[Config]], Iterable[str]]) -> None:
        """For a command that learns the algorithm only from the run."""
        for algorithm in ALGORITHMS.values():
            names = settings(algorithm.Config)
            taken = {action.dest for action in self._actions}
            self.add_settings(algorithm.Config, [name for name in names if name not in taken])


def train(argv: list[str]) -> int:
    if argv and not argv[0].startswith("-"):
        raise unknown("command", argv[0], COMMANDS)
    parser = Parser(
        "",
        f"{__doc__} Algorithms: {', '.join(ALGORITHMS)}. Other commands, each with --help: "
        f"{', '.join(COMMANDS)}.",
        "--algo NAME --help adds that algorithm's settings. Values in brackets are the defaults "
        "before the preset. --no-FLAG turns a switch off.",
    )
    parser.usage = "%(prog)s --algo NAME [--env ID...] [--seed N...] [--out RUN] [settings]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="Settings under the flags."
    )
    parser.add_argument(
        "--out", metavar="RUN", help="The run folder, or a URI [a new one in runs/]"
    )
    parser.add_trust()

    # The algorithm decides which flags exist, and the config file may be what names it.
    early = Parser("", None)
    early.add_argument("--algo")
    early.add_argument("--config", type=Path)
    asks_help = {"-h", "--help"}.intersection(argv)
    found, _ = early.parse_known_args([word for word in argv if word not in asks_help])
    settings = left_to_the_env(read_file(found.config)) if found.config else {}
    algo = found.algo or settings.get("algo")
    config_type = type(build_config({"algo": algo})) if algo or not asks_help else Config
    parser.add_settings(config_type, config_type.model_fields, GRID_SETTINGS)

    flags = parser.read(argv)
    out = flags.pop("out")
    del flags["config"]
    envs, seeds = (flags.get(name, []) for name in GRID_SETTINGS)
    settings |= flags | {name: flags[name][0] for name in GRID_SETTINGS if name in flags}
    build_config(settings)  # a mistake is named before the slower imports
    if found.config:
        from playfield.cluster.run.saved import check_config_file

        check_config_file(found.config, settings, flags)
    if len(envs) > 1 or len(seeds) > 1:
        from playfield.cluster.grid.runner import run_grid

        return run_grid(settings, envs, seeds, out)
    from playfield.cluster.tasks import train as commands

    return commands.train(settings, out)


def resume(argv: list[str]) -> int:
    parser = _run_parser(
        "resume", "Go on with a run, replay included. Budgets are totals, from the run's start."
    )
    parser.add_argument(
        "--reschedule",
        action="store_true",
        help="Set the learning rate as if the run had had this budget from its start. Without "
        "this, it goes on from where it was.",
    )
    parser.add_each_algorithms(lambda kind: kind.resumable())
    flags = parser.read(argv)
    from playfield.cluster.tasks import train as commands

    run, checkpoint, reschedule = (flags.pop(name) for name in ("run", "checkpoint", "reschedule"))
    return commands.resume(run, checkpoint, flags, reschedule)


def evaluate(argv: list[str]) -> int:
    parser = _run_parser("eval", "Score a run's agent on whole games. Needs no Ray.")
    parser.add_argument("--episodes", type=int, default=30, metavar="N", help="Games [30]")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="Picks the games [0]")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--video", type=Path, metavar="FILE.mp4", help="Film the first game.")
    parser.add_argument("--watch", action="store_true", help="Show the games in a window.")
    parser.add_each_algorithms(lambda kind: kind.marked(Mark.PLAY))
    flags = parser.read(argv)
    from playfield.cluster.tasks import evaluate as evaluation

    names = ("run", "checkpoint", "episodes", "seed", "json", "video", "watch")
    run, checkpoint, episodes, seed, as_json, video, watch = (flags.pop(name) for name in names)
    return evaluation.evaluate(run, checkpoint, episodes, seed, as_json, video, watch, flags)


def record(argv: list[str]) -> int:
    parser = _run_parser("record", "Write a dataset of a run's agent, playing as it does in eval.")
    parser.add_argument("--out", required=True, metavar="DATASET", help="A new folder or URI.")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="Games [100]")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="Picks the games [0]")
    parser.add_settings(Config, ["inline", "address", "nodes", "actors"])
    parser.add_each_algorithms(lambda kind: kind.marked(Mark.PLAY))
    flags = parser.read(argv)
    from playfield.cluster.tasks import record as recording

    names = ("run", "checkpoint", "out", "episodes", "seed")
    run, checkpoint, out, episodes, seed = (flags.pop(name) for name in names)
    return recording.record(run, checkpoint, out, episodes, seed, flags)


def inspect(argv: list[str]) -> int:
    parser = Parser("inspect", "Describe a dataset, with a histogram of its returns.")
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="Plot the returns in order.")
    flags = parser.read(argv)
    from playfield.cluster.data import inspection

    return inspection.inspect(flags["dataset"], flags["json"], flags["plot"])


def import_data(argv: list[str]) -> int:
    parser = Parser(
        "import",
        "Make a dataset from data in another format.",
        "The settings are for sources of whole screenshots. --no-grayscale keeps their colours.",
    )
    formats = "dqn-replay, minari, atari-head, grand-challenge or doom-hdf5"
    parser.add_argument("format", type=str.lower, metavar="FORMAT", help=formats)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("--out", required=True, metavar="DATASET", help="A new folder or URI.")
    parser.add_argument("--env", metavar="ID", help="Where it was played [as the source says]")
    views = ["frame_size", "frame_width", "grayscale", "doom_variables", "doom_resolution"]
    parser.add_settings(Config, [*views, "frame_skip", "max_noops", "max_episode_steps"])
    parser.add_trust()
    flags = {name: value for name, value in parser.read(argv).items() if value is not None}
    from playfield.cluster.data import imports

    return imports.import_data(flags.pop("format"), flags.pop("source"), flags.pop("out"), flags)


def export_data(argv: list[str]) -> int:
    parser = Parser("export", "Write a dataset in another format.")
    parser.add_argument("format", type=str.lower, metavar="FORMAT", help="minari or rllib")
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--out", required=True, metavar="TARGET", help="A new folder.")
    parser.add_argument("--view", metavar="NAME", help="For rllib, one of several views.")
    flags = parser.read(argv)
    from playfield.cluster.data import exports

    return exports.export_data(flags["format"], flags["dataset"], flags["out"], flags["view"])


def report(argv: list[str]) -> int:
    parser = Parser("report", "Compare runs in one HTML page, which needs no other file.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run, or a folder of runs.")
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="[report.html]"
    )
    flags = parser.read(argv)
    from playfield.cluster import report

    return report.report(flags["runs"], flags["out"])


def doctor(argv: list[str]) -> int:
    parser = Parser("doctor", "Check this machine, or every node of the cluster that it is in.")
    parser.add_settings(Config, ["address"])
    flags = parser.read(argv)
    from playfield.cluster.tasks import doctor

    return doctor.doctor(flags)


COMMANDS = {
    "resume": resume,
    "eval": evaluate,
    "record": record,
    "inspect": inspect,
    "import": import_data,
    "export": export_data,
    "report": report,
    "doctor": doctor,
}


def _run_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("run", metavar="RUN", help="The run folder, or its URI.")
    parser.add_argument(
        "--checkpoint",
        default="latest",
        metavar="NAME",
        help="latest, best, or a folder in RUN/checkpoints [latest]",
    )
    parser.add_trust()
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        with unwinding_on_signals(), trust.trusting(TRUST in argv):
            if argv and argv[0] in COMMANDS:
                return COMMANDS[argv[0]](argv[1:])
            return train(argv)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _last_words(f"error: {' '.join(describe(error).split())}")
        return error.exit_code if isinstance(error, PlayfieldError) else 1
    except KeyboardInterrupt as stop:
        _last_words("Stopped.")
        return 128 + int(stop.args[0] if stop.args else signal.SIGINT)
    finally:
        _drop_unwritable_output()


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


def run_and_exit() -> NoReturn:
    """Python waits at exit for every thread and process, and an env may have left some behind."""
    code = main()
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    sys.exit(code)


if __name__ == "__main__":
    run_and_exit()

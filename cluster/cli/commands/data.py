"""These commands work on datasets: `inspect`, `import` and `export`."""

from itertools import pairwise
from pathlib import Path

from playfield.cluster.cli.commands.saved_run import export_onnx
from playfield.cluster.cli.parser import Parser
from playfield.learners.core.config.composed import Config
from playfield.replay.common.errors import unknown

_EXPORT_FORMATS = "minari", "rllib", "onnx"
_IMPORT_SETTINGS = ["frame_size", "frame_width", "grayscale", "doom_variables", "doom_resolution"]
_IMPORT_SETTINGS += ["frame_skip", "max_noops", "max_episode_steps"]


def inspect(argv: list[str]) -> int:
    """Describe a dataset."""
    parser = Parser(
        "inspect",
        "Describe a dataset, with a histogram of its returns.",
        ["inspect data/pole --plot returns.png"],
    )
    parser.add_argument("dataset", metavar="DATASET", help="A folder or a URI.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="Plot the returns in order.")
    flags = parser.read(argv)
    from playfield.cluster.datasets import inspection

    return inspection.inspect(flags["dataset"], flags["json"], flags["plot"])


def import_data(argv: list[str]) -> int:
    """Make a dataset from another format."""
    parser = Parser(
        "import",
        "Make a dataset from data in another format.",
        ["import dqn-replay downloads/Pong --out data/pong"],
        "The settings are for sources of whole screenshots. --no-grayscale keeps their colours.",
    )
    formats = "dqn-replay, minari, atari-head, grand-challenge or doom-hdf5."
    parser.add_argument("format", type=str.lower, metavar="FORMAT", help=formats)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="The folder or file to read.")
    parser.add_argument("--out", required=True, metavar="DATASET", help="A new folder or URI.")
    parser.add_argument("--env", metavar="ID", help="Where it was played. [as the source says]")
    defaults = {name: Config.model_fields[name].default for name in _IMPORT_SETTINGS}
    parser.add_settings(Config, _IMPORT_SETTINGS, defaults)
    parser.add_trust()
    flags = {name: value for name, value in parser.read(argv).items() if value is not None}
    from playfield.cluster.datasets import imports

    return imports.import_data(flags.pop("format"), flags.pop("source"), flags.pop("out"), flags)


def export_data(argv: list[str]) -> int:
    """Write a dataset in another format, or hand a run over to `export onnx`."""
    place = _place_of_format(argv)
    if place is not None and argv[place].lower() == "onnx":
        return export_onnx(argv[:place] + argv[place + 1 :])
    parser = Parser(
        "export",
        "Write a dataset in another format, or a run's agent as an ONNX file.",
        ["export minari data/pole --out pole-v0", "export onnx runs/pole --out pole.onnx"],
        "The format onnx takes a run, and has flags of its own; see `export onnx --help`.",
    )
    parser.add_argument("format", type=str.lower, metavar="FORMAT", help="minari, rllib or onnx.")
    parser.add_argument("dataset", metavar="DATASET", help="A folder or a URI.")
    parser.add_argument("--out", required=True, metavar="TARGET", help="A new folder.")
    parser.add_argument("--view", metavar="NAME", help="For rllib, one of several views.")
    flags = parser.read(argv)
    if flags["format"] not in _EXPORT_FORMATS:
        raise unknown("format", flags["format"], _EXPORT_FORMATS)
    from playfield.cluster.datasets import exports

    return exports.export_data(flags["format"], flags["dataset"], flags["out"], flags["view"])


def _place_of_format(argv: list[str]) -> int | None:
    """The format decides which flags there are, so it is found before they are read."""
    for place, (before, word) in enumerate(pairwise(["", *argv])):
        if word.lower() in _EXPORT_FORMATS and before not in ("--out", "--view"):
            return place
    return None

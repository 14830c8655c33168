"""These commands work on datasets: `inspect`, `import` and `export`."""

from pathlib import Path

from playfield.cluster.cli.parser import Parser
from playfield.learners.core.config.composed import Config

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
    from playfield.cluster.data import inspection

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
    from playfield.cluster.data import imports

    return imports.import_data(flags.pop("format"), flags.pop("source"), flags.pop("out"), flags)


def export_data(argv: list[str]) -> int:
    """Write a dataset in another format."""
    parser = Parser(
        "export", "Write a dataset in another format.", ["export minari data/pole --out pole-v0"]
    )
    parser.add_argument("format", type=str.lower, metavar="FORMAT", help="minari or rllib.")
    parser.add_argument("dataset", metavar="DATASET", help="A folder or a URI.")
    parser.add_argument("--out", required=True, metavar="TARGET", help="A new folder.")
    parser.add_argument("--view", metavar="NAME", help="For rllib, one of several views.")
    flags = parser.read(argv)
    from playfield.cluster.data import exports

    return exports.export_data(flags["format"], flags["dataset"], flags["out"], flags["view"])

"""The `report` command compares runs."""

from pathlib import Path

from playfield.cluster.cli.parser import Parser


def report(argv: list[str]) -> int:
    """Write the page."""
    parser = Parser(
        "report", "Compare runs in one HTML page, which needs no other file.", ["report runs/grid"]
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run, or a folder of runs.")
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE.html", help="[report.html]"
    )
    flags = parser.read(argv)
    from playfield.cluster import report

    return report.report(flags["runs"], flags["out"])

"""The `report` command compares runs."""

import playfield
from playfield.cluster.cli.parser import Parser


def report(argv: list[str]) -> int:
    """Write the page, and its figures and tables."""
    parser = Parser(
        "report",
        "Compare runs in one HTML page, which needs no other file. Each figure is also written as "
        "PDF, and each table as CSV and LaTeX, to the folder FILE-files beside the page.",
        ["report runs/grid", "report runs/grid --baselines published.csv --out paper.html"],
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run, or a folder of runs.")
    parser.add_argument(
        "--out", default="report.html", metavar="FILE.html", help="The page. [report.html]"
    )
    parser.add_argument(
        "--baselines",
        metavar="FILE.csv",
        help="Published scores to draw beside the runs', with the columns agent, game, frames and "
        "score, and optionally protocol and source.",
    )
    playfield.report(**parser.read(argv), verbose=True)
    return 0

"""Benchmarks write their own tables of docs/performance.md with these functions."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from playfield.benchmarks.common import ROOT, machine
from playfield.replay.common.files import write_atomically

PAGE = ROOT / "docs" / "performance.md"


def timing_parser(description: str | None, seconds: int) -> argparse.ArgumentParser:
    """Return a parser with the flags that every timing benchmark has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=int, default=seconds, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3, help="of turns")
    add_write_docs(parser)
    return parser


def add_write_docs(parser: argparse.ArgumentParser) -> None:
    """Add the flag that `publish` reads."""
    parser.add_argument("--write-docs", action="store_true", help=f"put the table in {PAGE.name}")


def add_against(parser: argparse.ArgumentParser) -> None:
    """Add the flag that names another checkout, which then takes turns with this one."""

    def checkout(text: str) -> Path:
        if not Path(text, "launch.py").is_file():
            raise argparse.ArgumentTypeError(f"{text} has no launch.py")
        return Path(text).resolve()

    parser.add_argument("--against", type=checkout, help="the folder of another checkout")


def against(figure: str, target: str, met: bool) -> str:
    """Return a table's cell that shows a figure beside its target."""
    return f"**{figure}**; target {target}" + ("" if met else ": missed")


def listed(values: Sequence[float], form: str) -> str:
    """Return a table's cell with the median, and then each seed's value if there are several."""
    each = " / ".join(f"{value:{form}}" for value in values)
    return f"**{median(values):{form}}**" + (f" of {each}" if len(values) > 1 else "")


def publish(
    name: str, rows: Sequence[Sequence[str]], args: argparse.Namespace, how: str = ""
) -> None:
    """Print a table, whose first row is its head, and if asked put it between its two marks."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    turns = how or f"Medians of {args.rounds} turns of {args.seconds} seconds"
    table = "\n".join([*lines, "", f"{turns}, on {machine()}."])
    print(table, flush=True)
    if args.write_docs:
        marks = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        text, found = re.subn(marks, lambda m: f"{m[1]}\n{table}\n\n{m[2]}", PAGE.read_text())
        if found != 1:
            raise SystemExit(f"{PAGE} should have one <!-- {name} --> and an <!-- end --> after it")
        write_atomically(PAGE, text.encode())

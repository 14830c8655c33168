"""These commands open a saved run: `resume`, `eval`, `record` and `export onnx`."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import playfield
from playfield.actors.settings import Mark
from playfield.cluster.cli.parser import Parser
from playfield.learners.core.config.composed import Config
from playfield.learners.core.registry import ALGORITHMS


def resume(argv: list[str]) -> int:
    """Go on with a run."""
    parser = _parser(
        "resume",
        "Go on with a run, replay included. Budgets are totals, from the run's start. A setting "
        "that is not given keeps the run's own value.",
        ["resume runs/pole --steps 80000", "resume runs/pole --checkpoint best --inline"],
    )
    parser.add_argument(
        "--reschedule",
        action="store_true",
        help="Set the learning rate as if the run had had this budget from its start. Without "
        "this, it goes on from where it was.",
    )
    parser.add_argument(
        "--update-code",
        action="store_true",
        help="Use your plug-ins' files as they are now. Without this, the run's own copy is used.",
    )
    playfield.resume(verbose=True, **_read(parser, argv, lambda kind: kind.resumable()))
    return 0


def evaluate(argv: list[str]) -> int:
    """Score a run's agent."""
    parser = _parser(
        "eval",
        "Score a run's agent on whole episodes. This needs no Ray.",
        [
            "eval runs/pole --video pole.mp4",
            "eval runs/pole --checkpoint best --episodes 100 --json",
        ],
    )
    _add_episodes(parser, 30)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--video", type=Path, metavar="FILE.mp4", help="Film the first episode.")
    parser.add_argument("--watch", action="store_true", help="Show the episodes in a window.")
    flags = _read(parser, argv, lambda kind: kind.marked(Mark.PLAY))
    if not flags.pop("json"):
        playfield.evaluate(verbose=True, **flags)
        return 0
    from playfield.cluster.terminal import Terminal

    result = playfield.evaluate(**flags)
    Terminal(sys.stderr).print(*result.remarks)  # so that the JSON stands alone
    print(json.dumps(result.as_json()))
    return 0


def record(argv: list[str]) -> int:
    """Write a dataset of a run's agent."""
    parser = _parser(
        "record",
        "Write a dataset of a run's agent, playing as it does in eval.",
        ["record runs/pole --out data/pole --episodes 50"],
    )
    parser.add_argument("--out", required=True, metavar="DATASET", help="A new folder or URI.")
    _add_episodes(parser, 100)
    parser.add_settings(Config, ["inline", "address", "nodes", "actors"])
    playfield.record(verbose=True, **_read(parser, argv, lambda kind: kind.marked(Mark.PLAY)))
    return 0


def export_onnx(argv: list[str]) -> int:
    """Write a run's agent as an ONNX file."""
    parser = _parser(
        "export onnx",
        "Write a run's agent as one ONNX file, from its observation to its action.",
        ["export onnx runs/pole --out pole.onnx"],
    )
    parser.add_argument("--out", required=True, metavar="FILE.onnx", help="The file to write.")
    parser.add_argument(
        "--greedy",
        action="store_true",
        help="Always take the best action. Without this, the file draws its actions as eval does.",
    )
    flags = _read(parser, argv, lambda kind: kind.marked(Mark.PLAY))
    playfield.export_onnx(verbose=True, **flags)
    return 0


def _parser(command: str, description: str, examples: list[str]) -> Parser:
    parser = Parser(command, description, examples)
    parser.add_argument("run", metavar="RUN", help="The run folder, or its URI.")
    parser.add_argument(
        "--checkpoint",
        default="latest",
        metavar="NAME",
        help="latest, best, or a folder in RUN/checkpoints. [latest]",
    )
    parser.add_trust()
    return parser


def _add_episodes(parser: Parser, default: int) -> None:
    text = f"The number of episodes to play. [{default}]"
    parser.add_argument("--episodes", type=int, default=default, metavar="N", help=text)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="Picks the episodes. [0]")


def _read(
    parser: Parser, argv: list[str], settings: Callable[[type[Config]], Iterable[str]]
) -> dict[str, Any]:
    """The algorithm is known only from the run, so every built-in one adds its `settings`. A flag
    that none of them has may be a plug-in's."""
    for algorithm in ALGORITHMS.values():
        parser.add_settings(algorithm.Config, settings(algorithm.Config))
    known, rest = parser.parse_known_args(argv)
    if rest:
        from playfield.cluster.run.saved import plugin_config_type

        if kind := plugin_config_type(known.run):
            parser.add_settings(kind, settings(kind))
    return parser.read(argv)

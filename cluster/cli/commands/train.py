"""With no command, the command line trains one run or a grid of them."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import playfield
from playfield.cluster.cli.commands import COMMANDS
from playfield.cluster.cli.parser import Parser
from playfield.cluster.grid.axes import Combination, combinations, is_grid, seeds_of
from playfield.cluster.grid.env_sets import ENV_SETS
from playfield.learners.core.config.build import read_file
from playfield.learners.core.config.composed import Config
from playfield.learners.core.config.sections import RunConfig
from playfield.learners.core.registry import ALGORITHMS, algorithm_of
from playfield.replay.common.plugins import is_reference

_HELP = {"-h", "--help"}
_EXAMPLES = (
    "--algo rainbow --help",
    "--algo rainbow --env CartPole-v1 --steps 50000 --out runs/pole",
    "--algo rainbow --env CartPole-v1 --n-step 1 3 6 --seed 0 1 2 --steps 50000",
    "--algo a2c --env doom/basic hexagon --minutes 2",
    "--algo rainbow --tower my_code:MyTower --print-config",
    "eval runs/pole --video pole.mp4",
)
_GRID_NOTES = (
    "A setting with several values makes a grid, which trains every combination. A switch takes "
    f"`true false`, and --env takes the sets {', '.join(ENV_SETS)}.\n\n"
)
_NOTES = (
    "A value in brackets is the one that this command would run with, after its preset, config "
    "file and flags. The env settles most of those that are `auto`, and --print-config shows how. "
    "On a cluster with a free GPU, the default preset is `cluster`. --no-FLAG turns a switch off."
)


def train(argv: list[str]) -> int:
    """Train, or show the help or the settings of this command."""
    wants_help = bool(_HELP.intersection(argv))
    argv = [word for word in argv if word not in _HELP]
    early = _early_parser().parse_known_args(argv)[0]
    algos = early.algo or _algorithms_in(early.config)
    if wants_help and not algos:
        _parser([]).print_help()
        return 0

    flags = _parser([each.config for each in combinations({"algo": algos})]).read(argv)
    out, wants_config = flags.pop("out"), flags.pop("print_config")
    del flags["config"]
    settings = _read_file(early.config, flags) | flags
    found = combinations(settings)  # a mistake is named before the slower imports
    seeds = seeds_of(settings, found[0])

    if wants_help:
        _parser([_as_it_would_run(each) for each in found], seeds).print_help()
    elif wants_config:
        from playfield.cluster.tasks.print_config import print_config

        print_config(settings)
    elif is_grid(settings):
        playfield.grid(out=out, verbose=True, **settings)
    else:
        playfield.train(out=out, verbose=True, **settings)
    return 0


def _early_parser() -> Parser:
    """The algorithms decide which flags exist, and the config file may be what names them."""
    parser = Parser("")
    parser.add_argument("--algo", nargs="+")
    parser.add_argument("--config", type=Path)
    _add_version(parser)
    return parser


def _parser(configs: Sequence[Config], seeds: Sequence[int] = (0,)) -> Parser:
    """Return the parser of these runs' flags, or with no run, of those that say where to start."""
    parser = Parser(
        "",
        "Playfield trains game-playing agents from pixels, on Ray.\n\n"
        f"Its other commands each have a --help: {', '.join(COMMANDS)}.",
        _EXAMPLES,
        _GRID_NOTES + (_NOTES if configs else "--algo NAME --help shows all of its settings."),
    )
    parser.usage = "%(prog)s --algo NAME [--env ID] [--out RUN] [--SETTING VALUE...]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="Settings under the flags."
    )
    parser.add_argument(
        "--out", metavar="RUN", help="The run's or the grid's folder, or a URI. [one in runs/]"
    )
    parser.add_argument(
        "--print-config",
        action="store_true",
        help="Check the settings, print them as they would run, and do not train.",
    )
    parser.add_trust()
    _add_version(parser)
    choices: dict[str, Any] = {"algo": [*ALGORITHMS, "module:Class"]}
    if not configs:
        basics = "algo", "preset", "seed", "steps", "minutes", "inline", "env"
        parser.add_settings(Config, basics, None, choices, takes_lists=True)
        return parser
    by_algo = {config.algo: config for config in configs}.values()
    choices["preset"] = {name: None for each in by_algo for name in algorithm_of(each).presets}
    values: dict[str, list[Any]] = defaultdict(list)
    for config in configs:
        for name, value in config:
            values[name].append(value)
    values["seed"] = list(seeds)
    for kind in (type(each) for each in by_algo):
        names = dict.fromkeys([*RunConfig.model_fields, *kind.model_fields])
        parser.add_settings(kind, names, values, choices, takes_lists=True)
    return parser


def _add_version(parser: argparse.ArgumentParser) -> None:
    version = f"playfield {playfield.__version__}"
    parser.add_argument("--version", action="version", version=version, help="Show the version.")


def _algorithms_in(path: Path | None) -> Any:
    """Someone else's run may name a plug-in there, which must not be imported without trust."""
    algos = read_file(path, lists=True).get("algo") if path else None
    needs_check = is_reference(algos) or isinstance(algos, list)
    return _read_file(path, {})["algo"] if needs_check else algos


def _read_file(path: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    if path is None:
        return {}
    from playfield.cluster.run.saved import read_config_file

    return read_config_file(path, flags)


def _as_it_would_run(each: Combination) -> Config:
    """Only a run that takes settings from a dataset or a parent needs the slower imports."""
    if not (each.config.parent or each.config.dataset_place):
        return each.config
    from playfield.cluster.run.resolve import resolve_config

    return resolve_config(each.settings)

"""With no command, the command line trains one run or a grid of them."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import playfield
from playfield.cluster.cli.commands import COMMANDS
from playfield.cluster.cli.parser import Parser
from playfield.learners.core.config.build import build_config, read_file
from playfield.learners.core.config.composed import Config
from playfield.learners.core.config.sections import RunConfig
from playfield.learners.core.registry import ALGORITHMS, algorithm_of
from playfield.replay.common.plugins import is_reference

GRID_SETTINGS = ("env", "seed")
_HELP = {"-h", "--help"}
_EXAMPLES = (
    "--algo rainbow --help",
    "--algo rainbow --env CartPole-v1 --steps 50000 --out runs/pole",
    "--algo a2c --env doom/basic hexagon --seed 0 1 2 --minutes 2",
    "--algo rainbow --tower my_code:MyTower --print-config",
    "eval runs/pole --video pole.mp4",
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
    algo = early.algo or _algorithm_in(early.config)
    if wants_help and not algo:
        _parser(None).print_help()
        return 0

    default = build_config({"algo": algo})
    flags = _parser(default).read(argv)
    out, wants_config = flags.pop("out"), flags.pop("print_config")
    del flags["config"]
    envs, seeds = (flags.pop(name, []) for name in GRID_SETTINGS)
    for name, values in zip(GRID_SETTINGS, (envs, seeds), strict=True):
        if values:
            flags[name] = values[0]
    settings = _read_file(early.config, flags) | flags
    config = build_config(settings)  # a mistake is named before the slower imports

    if wants_help:
        _parser(_as_it_would_run(config, settings)).print_help()
    elif wants_config:
        from playfield.cluster.tasks.print_config import print_config

        print_config(settings, envs, seeds)
    elif len(envs) > 1 or len(seeds) > 1:
        from playfield.cluster.grid.runner import run_grid

        return run_grid(settings, envs, seeds, out)
    else:
        playfield.train(out=out, verbose=True, **settings)
    return 0


def _early_parser() -> Parser:
    """The algorithm decides which flags exist, and the config file may be what names it."""
    parser = Parser("")
    parser.add_argument("--algo")
    parser.add_argument("--config", type=Path)
    _add_version(parser)
    return parser


def _parser(config: Config | None) -> Parser:
    """Return the parser of an algorithm's flags, or with none of those that say where to start."""
    parser = Parser(
        "",
        "Playfield trains game-playing agents from pixels, on Ray.\n\n"
        f"Its other commands each have a --help: {', '.join(COMMANDS)}.",
        _EXAMPLES,
        _NOTES if config else "--algo NAME --help shows all settings of that algorithm.",
    )
    parser.usage = "%(prog)s --algo NAME [--env ID...] [--seed N...] [--out RUN] [settings]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="Settings under the flags."
    )
    parser.add_argument(
        "--out", metavar="RUN", help="The run folder, or a URI. [a new one in runs/]"
    )
    parser.add_argument(
        "--print-config",
        action="store_true",
        help="Check the settings, print them as they would run, and do not train.",
    )
    parser.add_trust()
    _add_version(parser)
    choices: dict[str, Any] = {"algo": [*ALGORITHMS, "module:Class"]}
    if config is None:
        basics = "algo", "preset", "seed", "steps", "minutes", "inline", "env"
        parser.add_settings(Config, basics, None, choices, GRID_SETTINGS)
        return parser
    kind = type(config)
    choices["preset"] = algorithm_of(config).presets
    names = dict.fromkeys([*RunConfig.model_fields, *kind.model_fields])
    parser.add_settings(kind, names, dict(config), choices, GRID_SETTINGS)
    return parser


def _add_version(parser: argparse.ArgumentParser) -> None:
    version = f"playfield {playfield.__version__}"
    parser.add_argument("--version", action="version", version=version, help="Show the version.")


def _algorithm_in(path: Path | None) -> Any:
    """Someone else's run may name a plug-in there, which must not be imported without trust."""
    algo = read_file(path).get("algo") if path else None
    return _read_file(path, {})["algo"] if is_reference(algo) else algo


def _read_file(path: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    if path is None:
        return {}
    from playfield.cluster.run.saved import read_config_file

    return read_config_file(path, flags)


def _as_it_would_run(config: Config, settings: Mapping[str, Any]) -> Config:
    """Only a run that takes settings from a dataset or a parent needs the slower imports."""
    if not (config.parent or config.dataset_place):
        return config
    from playfield.cluster.run.resolve import resolve_config

    return resolve_config(settings)

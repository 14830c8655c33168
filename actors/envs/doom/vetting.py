"""The driver makes these checks of someone's .cfg before a command plays it."""

import hashlib
import os
import re
from contextlib import closing
from pathlib import Path

from playfield.actors.config import EnvConfig, is_cfg
from playfield.actors.envs.doom import archives, files, harmless, scenario
from playfield.actors.envs.doom.engine import Engine
from playfield.actors.envs.doom.scenario import Game
from playfield.actors.envs.interfaces import EpisodeLostError
from playfield.replay.common import trust
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import printable

START_ATTEMPTS = 3  # one failure may be the machine's
# A level's scripts cannot reach the console. An alias can, by taking the name of a variable that
# ViZDoom sets, and GAMEINFO can load further files with aliases in them.
_RISKY_LUMPS = {
    "KEYCONF": ("console aliases", re.compile(rb"alias", re.IGNORECASE)),
    "GAMEINFO": ("further files to load", re.compile(rb"load[\0- ]*[=/]", re.IGNORECASE)),
    archives.UNREAD: ("an archive that cannot be checked", re.compile(b"")),
}


def vet(config: EnvConfig) -> None:
    """Refuse a .cfg that cannot start, or that could do more than play without being trusted.

    Only the driver calls this: workers on other nodes have no record of what was trusted.
    """
    if not is_cfg(config.env) and config.env_kwargs is None:  # a bundled scenario, as it comes
        return
    cfg = scenario.find(config.env)
    given = scenario.given_arguments(cfg, config)
    shown = f"{config.env} with its env_kwargs" if config.env_kwargs else str(cfg)
    if doubtful := [str(each) for each in given if not harmless.is_harmless(each)]:
        trust.require(str(cfg), {"game_args": " ".join(doubtful)}, shown)
    trust.require(str(cfg), _risky_contents(scenario.load(config), cfg), shown)
    _check_start(config, cfg)


def _risky_contents(game: Game, cfg: Path) -> dict[str, str]:
    """Describe each file that can give commands, with a hash, so that trust ends if it changes."""

    def described(kind: str, content: bytes) -> str:
        return f"{kind} (sha256 {hashlib.sha256(content).hexdigest()[:32]})"

    risks: dict[Path, list[str]] = {}
    for script in files.named(game.arguments, *files.SCRIPTS):
        risks[script] = [described("commands", files.read_script(script, cfg))]
    for archive in game.archives:
        with archives.reading(archive, cfg):
            for lump in archives.lumps(archive):
                content = lump.read()  # which also finds damage inside a .pk3
                for name, (kind, pattern) in _RISKY_LUMPS.items():
                    if lump.name.startswith(name) and pattern.search(content):
                        risks.setdefault(archive, []).append(described(kind, content))
    return {os.path.relpath(path, cfg.parent): ", ".join(each) for path, each in risks.items()}


def _check_start(config: EnvConfig, cfg: Path) -> None:
    """Start the engine, since only it can tell whether a mod's definitions and maps are sound."""
    for _ in range(START_ATTEMPTS):
        game = scenario.load(config)
        game.set_console_enabled(True)
        with closing(Engine(game)) as engine:
            try:
                engine.start(game.engine_files)
                return
            except EpisodeLostError as error:
                reason = " ".join(str(error.__cause__).split())
                # The engine dies without a word of a bad definition, so say how far it came.
                if last_line := engine.log().strip().rpartition("\n")[2]:
                    reason += f" (its last line was {last_line!r})"
    loaded = ", ".join(path.name for path in game.archives)
    raise InputError(printable(f"ViZDoom cannot start {cfg} with {loaded}: {reason}"))

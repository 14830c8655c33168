"""From `doom/NAME` or the path of a .cfg to a game that is configured and checked."""

import struct
import tempfile
import zipfile
from contextlib import chdir
from itertools import combinations
from pathlib import Path

import vizdoom
from vizdoom import Button, DoomGame

from actors.config import DOOM_PREFIX, MAX_ACTIONS, EnvConfig, is_cfg
from actors.doom.engine import output_to
from replay.errors import InputError, unknown

MAX_CFG_BYTES = 1_000_000
DELTA_PER_TIC = 5.0  # degrees or map units, where the .cfg sets no maximum for an analog button
_BUNDLED = Path(vizdoom.scenarios_path)
_MULTIPLAYER = ("cig", "multi", "multi_duel")
_OPPOSITES = (
    {Button.MOVE_LEFT, Button.MOVE_RIGHT},
    {Button.TURN_LEFT, Button.TURN_RIGHT},
    {Button.MOVE_FORWARD, Button.MOVE_BACKWARD},
    {Button.MOVE_UP, Button.MOVE_DOWN},
    {Button.LOOK_UP, Button.LOOK_DOWN},
    {Button.SELECT_NEXT_WEAPON, Button.SELECT_PREV_WEAPON},
)


def load(config: EnvConfig) -> DoomGame:
    """A headless game that has not been started."""
    path = _find(config.env)
    game = DoomGame()
    try:
        if path.stat().st_size > MAX_CFG_BYTES:
            raise InputError(f"{path} is too large for a .cfg (over 1 MB)")
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    # ViZDoom only prints what it cannot read, and would play on without it.
    with tempfile.TemporaryFile("w+", errors="replace") as log, chdir(path.parent):
        with output_to(log):
            understood = game.set_config(text)
        if not understood:
            log.seek(0)
            problem = log.readline().partition('"config string". ')[2].rpartition(". Line")[0]
            raise InputError(f"{path} is not a valid ViZDoom .cfg: {problem}")
        _check_wads(game, path)
    if not game.get_available_buttons():
        raise InputError(f"{path} lists no available_buttons")
    if {"-host", "-join"} & set(game.get_game_args().lower().split()):
        raise InputError(f"{path} is a multiplayer game, which is not supported")

    if config.doom_variables is not None:
        known = {name.lower(): each for name, each in vizdoom.GameVariable.__members__.items()}
        names = dict.fromkeys(config.doom_variables.lower().replace(",", " ").split())
        for name in names.keys() - known.keys():
            raise unknown("game variable", name, known)
        game.set_available_game_variables([known[name] for name in names])

    resolutions = {
        name.removeprefix("RES_").lower(): value
        for name, value in vizdoom.ScreenResolution.__members__.items()
    }
    if config.doom_resolution not in resolutions:
        raise unknown("doom_resolution", config.doom_resolution, resolutions)
    game.set_screen_resolution(resolutions[config.doom_resolution])
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_depth_buffer_enabled(config.doom_depth)
    game.set_labels_buffer_enabled(config.doom_labels)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_doom_config_path("")  # each engine keeps its own
    for turn_off in (
        game.set_window_visible,
        game.set_sound_enabled,
        game.set_audio_buffer_enabled,
        game.set_automap_buffer_enabled,
        game.set_objects_info_enabled,
        game.set_sectors_info_enabled,
    ):
        turn_off(False)
    return game


def _find(env: str) -> Path:
    if is_cfg(env):
        return Path(env)
    if env.removeprefix(DOOM_PREFIX) in _MULTIPLAYER:
        raise InputError(f"{env} is a multiplayer game, which is not supported")
    bundled = {DOOM_PREFIX + path.stem: path for path in _BUNDLED.glob("*.cfg")}
    if env not in bundled:
        raise unknown("env", env, bundled)
    return bundled[env]


def _check_wads(game: DoomGame, cfg: Path) -> None:
    """Given a broken scenario or an unknown map, the engine plays another level or hangs."""
    main = Path(game.get_doom_game_path() or "freedoom2.wad")
    if not main.exists() and (_BUNDLED.parent / main.name).exists():
        main = _BUNDLED.parent / main.name  # Freedoom comes with the engine
    wads = [main.absolute()]
    game.set_doom_game_path(str(wads[0]))
    if scenario := game.get_doom_scenario_path():
        wads.append(Path(scenario).absolute())
        game.set_doom_scenario_path(str(wads[1]))
    names = set()
    for wad in wads:
        try:
            names |= _lump_names(wad)
        except (OSError, ValueError, struct.error, zipfile.BadZipFile) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not a whole .wad"
            raise InputError(f"cannot read {wad}, which {cfg} names: {reason}") from error
    if "PLAYPAL" not in names:  # the colours, which only a whole game has
        raise InputError(f"{cfg} needs a whole game as its doom_game_path, and {main} is not one")
    if game.get_doom_map().upper() == "MAP01" and "MAP01" not in names and "E1M1" in names:
        game.set_doom_map("E1M1")  # ViZDoom's default suits only the second game's level names
    if game.get_doom_map().upper() not in names:
        raise InputError(f"{cfg} names the map {game.get_doom_map()}, which no .wad of it has")


def _lump_names(wad: Path) -> set[str]:
    with wad.open("rb") as file:
        kind, count, start = struct.unpack("<4sII", file.read(12))
        if kind.startswith(b"PK"):  # a .pk3
            return {Path(name).stem.upper() for name in zipfile.ZipFile(file).namelist()}
        if kind not in (b"IWAD", b"PWAD") or start + 16 * count > wad.stat().st_size:
            raise ValueError("no directory")
        file.seek(start)
        entries = struct.iter_unpack("8x8s", file.read(16 * count))
    return {name.partition(b"\0")[0].decode("latin-1").upper() for (name,) in entries}


def actions(game: DoomGame, most: int) -> list[list[float]]:
    """The value of each button in each action: none pressed, then each way to press up to `most`.
    An analog button has two directions. Opposites are never pressed together."""
    buttons = game.get_available_buttons()
    presses: list[tuple[Button, float]] = []
    for button in buttons:
        size = game.get_button_max_value(button) or DELTA_PER_TIC
        values = (-size, size) if vizdoom.is_delta_button(button) else (1.0,)
        presses += [(button, value) for value in values]
    found = []
    for count in range(most + 1):
        for pressed in map(dict, combinations(presses, count)):
            if len(pressed) == count and not any(pair <= pressed.keys() for pair in _OPPOSITES):
                found.append([pressed.get(button, 0.0) for button in buttons])
            if len(found) > MAX_ACTIONS:
                raise InputError(f"doom_buttons = {most} gives over {MAX_ACTIONS:,} actions")
    return found

"""`doom/NAME`, or the path of a .cfg, is turned into a game that is configured and checked."""

import os
import re
import tempfile
from contextlib import chdir
from itertools import combinations
from pathlib import Path

import vizdoom
from vizdoom import Button, DoomGame

from playfield.actors.config import DOOM_PREFIX, MAX_ACTIONS, EnvConfig, is_cfg
from playfield.actors.envs.doom import archives, arguments, files, harmless, keywords, time_limit
from playfield.actors.envs.doom.arguments import Argument
from playfield.actors.envs.doom.engine import output_to
from playfield.replay.common.errors import InputError, unknown

MAX_CFG_BYTES = 1_000_000
DELTA_PER_TIC = 5.0  # degrees or map units, where the .cfg sets no maximum for an analog button
_BUNDLED = Path(vizdoom.scenarios_path)
_MULTIPLAYER = ("cig", "multi", "multi_duel")
_NETWORK = ("-host", "-join", "-connect")
_MAP_NAME = re.compile(r"\w[\w.-]*")  # it becomes part of a console command
_OPPOSITES = (
    {Button.MOVE_LEFT, Button.MOVE_RIGHT},
    {Button.TURN_LEFT, Button.TURN_RIGHT},
    {Button.MOVE_FORWARD, Button.MOVE_BACKWARD},
    {Button.MOVE_UP, Button.MOVE_DOWN},
    {Button.LOOK_UP, Button.LOOK_DOWN},
    {Button.SELECT_NEXT_WEAPON, Button.SELECT_PREV_WEAPON},
)


class Game(DoomGame):
    """This DoomGame also holds what its engine arguments came to."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: list[Argument] = []  # with absolute paths
        self.archives: list[Path] = []  # the game, the scenario and the mods
        self.time_limit = 0  # the tic of the level at which an episode is cut off, if any
        self.engine_files: dict[str, bytes] = {}  # for the folder that the engine runs in


def load(config: EnvConfig) -> Game:
    """Return a headless game that has not been started."""
    path = find(config.env)
    game = _read(path, config)
    _apply_arguments(game, path)
    _check_wads(game, path)
    if not game.get_available_buttons():
        raise InputError(f"{path} lists no available_buttons")
    if config.doom_variables is not None:
        game.set_available_game_variables(_game_variables(config.doom_variables))
    _make_headless(game, config)
    return game


def _game_variables(text: str) -> list[vizdoom.GameVariable]:
    """Return the variables that the text names, each once."""
    known = {name.lower(): each for name, each in vizdoom.GameVariable.__members__.items()}
    names = dict.fromkeys(text.lower().replace(",", " ").split())
    for name in names:
        if name not in known:
            raise unknown("game variable", name, known)
    return [known[name] for name in names]


def _make_headless(game: Game, config: EnvConfig) -> None:
    """Override the .cfg's screen, window, sound and mode."""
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


def find(env: str) -> Path:
    """Return the absolute path of an env's .cfg."""
    if is_cfg(env):
        return Path(env).absolute()
    if env.removeprefix(DOOM_PREFIX) in _MULTIPLAYER:
        raise InputError(f"{env} is a multiplayer game, which is not supported")
    bundled = {DOOM_PREFIX + path.stem: path for path in _BUNDLED.glob("*.cfg")}
    if env not in bundled:
        raise unknown("env", env, bundled)
    return bundled[env]


def given_arguments(cfg: Path, config: EnvConfig | None = None) -> list[Argument]:
    """Return the engine arguments of this .cfg and the config, opening no file that they name."""
    given = arguments.parse(_read(cfg, config).get_game_args())
    _refuse_multiplayer(given, cfg)
    return given


def _read(path: Path, config: EnvConfig | None) -> Game:
    """Return a game with the .cfg's keys, and then those of the config's `env_kwargs`."""
    game = Game()
    try:
        if path.stat().st_size > MAX_CFG_BYTES:
            raise InputError(f"{path} is too large for a .cfg (over 1 MB)")
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    problem = _configure(game, text, path.parent)
    if problem is not None:
        raise InputError(f"{path} is not a valid ViZDoom .cfg: {problem}")
    lines = keywords.cfg_lines(config) if config else {}
    for key, line in lines.items():
        problem = _configure(game, line, path.parent)
        if problem is not None:
            reason = problem.removesuffix(" in line #1")
            raise InputError(f"env_kwargs has a {key} that ViZDoom cannot read: {reason}")
    return game


def _configure(game: Game, text: str, folder: Path) -> str | None:
    """Apply the lines of a .cfg in this folder, and return the first problem, if there is one."""
    # ViZDoom only prints what it cannot read, and would play on without it.
    with tempfile.TemporaryFile("w+", errors="replace") as log, chdir(folder):
        with output_to(log):
            understood = game.set_config(text)
        if understood:
            return None
        log.seek(0)
        return log.readline().partition('"config string". ')[2].rpartition(". Line")[0]


def _refuse_multiplayer(given: list[Argument], cfg: Path) -> None:
    if any(argument.name in _NETWORK for argument in given):
        raise InputError(f"{cfg} is a multiplayer game, which is not supported")


def _apply_arguments(game: Game, cfg: Path) -> None:
    """Replace the .cfg's engine arguments with what was understood of them and checked."""
    game.arguments = files.resolve(arguments.parse(game.get_game_args()), cfg)
    _refuse_multiplayer(game.arguments, cfg)
    game.time_limit = time_limit.tics(game.arguments, cfg)
    if 0 < game.time_limit <= game.get_episode_start_time():
        raise InputError(
            f"{cfg} has a time limit of {game.time_limit} tics, "
            "which is over by its episode_start_time"
        )
    # ViZDoom puts its own -iwad and -config first, and the engine reads only those.
    for main in files.named(game.arguments, "-iwad"):
        game.set_doom_game_path(str(main))
    for settings in files.named(game.arguments, "-config"):
        game.engine_files["_vizdoom.ini"] = files.read_script(settings, cfg)
    passed = [
        argument
        for argument in time_limit.postponed(game.arguments, game.time_limit)
        if argument.name not in ("@", "-iwad", "-config") and not harmless.is_overridden(argument)
    ]
    game.clear_game_args()
    if passed:
        game.engine_files["arguments"] = arguments.response_file(passed)
        game.add_game_args("@arguments")


def _check_wads(game: Game, cfg: Path) -> None:
    """Refuse a broken scenario or an unknown map, on which the engine plays another or hangs."""
    main = cfg.parent / (game.get_doom_game_path() or "freedoom2.wad")
    if not os.path.exists(main) and os.path.exists(files.SHIPPED / main.name):
        main = files.SHIPPED / main.name  # Freedoom comes with the engine
    game.set_doom_game_path(str(main))
    game.archives = [main]
    if scenario := game.get_doom_scenario_path():
        game.set_doom_scenario_path(str(cfg.parent / scenario))
        game.archives.append(cfg.parent / scenario)
    game.archives += files.named(game.arguments, "-file", "+pullin")
    names: set[str] = set()
    for archive in game.archives:
        files.check_name(archive, cfg)
        with archives.reading(archive, cfg):
            names.update(lump.name for lump in archives.lumps(archive))
    if "PLAYPAL" not in names:  # the colours, which only a whole game has
        raise InputError(f"{cfg} needs a whole game as its doom_game_path, and {main} is not one")
    _check_map(game, names, cfg)


def _check_map(game: Game, names: set[str], cfg: Path) -> None:
    """Refuse a map that is not among the `names` of the lumps."""
    if game.get_doom_map().upper() == "MAP01" and "MAP01" not in names and "E1M1" in names:
        game.set_doom_map("E1M1")  # ViZDoom's default suits only the second game's level names
    level = game.get_doom_map()
    if not _MAP_NAME.fullmatch(level):
        raise InputError(f"{cfg} has doom_map = {level!r}, which is not the name of a map")
    if level.upper() not in names and archives.UNREAD not in names:
        raise InputError(f"{cfg} names the map {level}, which no .wad of it has")


def actions(game: DoomGame, most: int) -> list[list[float]]:
    """Return each button's value in each action: none pressed, then each way to press up to `most`.

    An analog button has two directions. Opposites are never pressed together.
    """
    buttons = game.get_available_buttons()
    presses: list[tuple[Button, float]] = []
    for button in buttons:
        size = game.get_button_max_value(button) or DELTA_PER_TIC
        values = (-size, size) if vizdoom.is_delta_button(button) else (1.0,)
        presses += [(button, value) for value in values]
    found = []
    for count in range(most + 1):
        for combination in combinations(presses, count):
            pressed = dict(combination)
            repeats_a_button = len(pressed) < count
            if repeats_a_button or any(pair <= pressed.keys() for pair in _OPPOSITES):
                continue
            found.append([pressed.get(button, 0.0) for button in buttons])
            if len(found) > MAX_ACTIONS:
                raise InputError(f"doom_buttons = {most} gives over {MAX_ACTIONS:,} actions")
    return found

"""The files that a .cfg's engine arguments name are found, checked and loaded."""

import os

import numpy as np
import pytest

from playfield.actors.envs.make import probe
from playfield.replay.common.errors import InputError

from doom_mods import (
    BASIC,
    BUNDLED,
    basic_lumps,
    episode,
    health,
    pk3,
    wad,
)


@pytest.mark.parametrize(
    "line",
    [
        "game_args += -file mod.wad",
        "GameArgs = -FILE mod.wad",
        "game_args = -file other.wad mod.wad +sv_cheats 1",
        "game_args = -file other.wad\ngame_args += -fast -file mod.wad",
        "game_args = -file gone.wad\ngame_args = -file mod.wad # the player's health",
        'game_args = -file "more mods/a mod.wad"',
        "game_args = -file 'more mods\\A MOD.WAD'",
        'game_args = "-file mod.wad"',
        'game_args = -file "../my maps/more mods/unpacked"',
        'game_args = -file "more mods/unpacked/dehacked.txt"',
        "game_args = -file mod",
        "game_args = -file mo*.wad",
        "game_args = mod.wad",
        "game_args = -file mod.pk3",
        "game_args = -file patch.deh",
        "game_args = -deh patch.deh",
        "game_args = -deh including",
        "game_args = -bex patch.bex",
    ],
)
def test_a_file_is_found_beside_the_cfg_and_loaded(cfg, line):
    assert health(cfg(line)) == 61


def test_a_cfg_saved_on_windows_loads_its_files(cfg):
    assert health(cfg("game_args += -file mod.wad\r\n\r\n", "utf-8-sig")) == 61


@pytest.mark.parametrize("mod", ["level.wad", "level.pk3", "nested.pk3"])
def test_a_map_may_be_in_a_mod_only(cfg, folder, mod):
    level = wad((b"ARENA", b""), *basic_lumps()[1:])
    (folder / "level.wad").write_bytes(level)
    pk3(folder / "level.pk3", {"maps/arena.wad": level})
    pk3(folder / "nested.pk3", {"level.wad": level})
    assert health(cfg(f"doom_map = arena\ngame_args = -file {mod}")) == 100


@pytest.mark.parametrize("name", ["freedoom1.wad", "own.wad"])
def test_iwad_chooses_the_game(cfg, folder, name):
    (folder / "own.wad").symlink_to(BUNDLED.parent / "freedoom1.wad")
    lines = "doom_map = e1m1\nepisode_timeout = 8\n"
    ours = episode(cfg(f"{lines}game_args = -iwad {name}"))
    np.testing.assert_equal(ours, episode(cfg(f"{lines}doom_game_path = freedoom1.wad")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-file mod.wad gone.wad", "gone.wad, which .* No such file"),
        ("-file gone*.wad", "No such file"),
        ("-deh gone.deh", "No such file"),
        ("-iwad gone.wad", "No such file"),
        ("-iwad mod.wad", "needs a whole game"),
        ("-deh -fast", "-deh with no file"),
        ("-file cut.wad", "not a whole .wad"),
        ("-file empty.wad", "not a whole .wad"),
        ("-file cut.pk3", "not a whole .wad"),
        ("-file changed.pk3", "not a whole .wad"),
        ("-file pipe", "not a file"),
        ("-deh mine.cfg", "not a DeHackEd patch"),
        ("-bex mod.wad", "not a DeHackEd patch"),
        ("-file nonsense.wad", "cannot start .*nonsense.wad: .*actor definitions"),
        ("-deathmatch", "cannot start .*No deathmatch starts"),
        ("+timelimit 0.0005", "over by its episode_start_time"),
        ("+timelimit 1e30", "has the time limit"),
    ],
)
def test_what_cannot_be_played_is_refused_in_one_line(cfg, folder, arguments, message):
    packed = (folder / "mod.pk3").read_bytes()
    (folder / "cut.wad").write_bytes(BASIC[:-9])
    (folder / "empty.wad").touch()
    (folder / "cut.pk3").write_bytes(packed[:-30])
    (folder / "changed.pk3").write_bytes(packed.replace(b"= 61", b"= 62"))
    (folder / "nonsense.wad").write_bytes(wad((b"DECORATE", b"actor {{{")))
    os.mkfifo(folder / "pipe")
    with pytest.raises(InputError, match=message) as refusal:
        probe(cfg(f"game_args = {arguments}"))
    assert "\n" not in str(refusal.value)

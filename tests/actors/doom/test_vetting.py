"""A .cfg that could do more than play needs trust."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from playfield.actors.envs.doom import harmless, scenario
from playfield.actors.envs.doom.env import DoomEnv
from playfield.actors.envs.make import probe
from playfield.replay.common.errors import InputError
from playfield.replay.common.trust import trusting

from doom_mods import ALIAS, BASIC, BUNDLED, episode, health, pk3, wad


@pytest.mark.parametrize(
    "arguments",
    [
        "+logfile {victim}",
        "-fast +LogFile {victim}",
        '"+logfile" {victim}',
        "-fast # +logfile {victim}",
        "+sv_cheats 1;logfile {victim}",
        "+name x;logfile {victim}",
        '+name x";logfile {victim}',
        "+sv_cheats;logfile {victim}",
        "+name $save_dir",
        "+writeini {victim}",
        "+set statfile {victim}",
        "+set sv_cheats 1;logfile {victim}",
        "+alias viz_override_player quit",
        "+exec script.txt",
        "-exec script.txt",
        "-file mod.wad @script.txt",
        "-config {victim}",
        "-savedir {victim}",
        "-record {victim}",
        "+viz_instance_id 1",
        "+viz_controlled 0",
        "+never_heard_of 1",
    ],
)
def test_an_argument_not_known_to_be_harmless_needs_trust(cfg, tmp_path, arguments):
    (victim := tmp_path / "victim").write_text("mine")
    with pytest.raises(InputError, match=r"game_args = .*add --trust"):
        probe(cfg(f"game_args += {arguments.format(victim=victim)}"))
    assert victim.read_text() == "mine"


def test_ordinary_arguments_need_no_trust_and_cannot_change_the_screen(cfg, folder):
    shutil.copy(BUNDLED / "cig.wad", folder / "basic.wad")
    config = cfg(
        "game_args += -deathmatch -nomonsters -fast -skill 3 +sv_cheats 1 +freelook true\n"
        "game_args += +sv_noautoaim 1 +set sv_gravity 400.5 +viz_respawn_delay 0 +viz_nocheat 0\n"
        'game_args += +name "Our AI" +colorset 0 +viz_am_scale -1 +dmflags 4 # as in CIG\n'
        "game_args += +viz_bots_path bots.cfg +viz_screen_format 8 +viz_async 1\n"
    )
    probe(config)
    with closing(DoomEnv(config)) as env:
        red, green, _ = np.moveaxis(env.reset(seed=0)[0]["screen"].astype(int), 2, 0)
    assert red[60:].mean() > 10 and not np.array_equal(red, green)


def test_no_bundled_scenario_would_need_trust():
    given = [each for path in BUNDLED.glob("*.cfg") for each in scenario.given_arguments(path)]
    assert given and all(map(harmless.is_harmless, given))


def test_trust_is_remembered_for_the_same_arguments_and_workers_need_none(cfg, folder):
    config = cfg("game_args = +logfile engine.log")
    assert health(config) == 100
    (folder / "engine.log").unlink()
    with trusting():
        probe(config)
    assert (folder / "engine.log").exists()
    probe(cfg("game_args = -fast +logfile engine.log"))
    with pytest.raises(InputError, match="--trust"):
        probe(cfg("game_args = +logfile another.log"))


@pytest.mark.parametrize(
    ("arguments", "script"),
    [
        ("@script.txt", "-file mod.wad -timer 0.01"),
        ("-file mod.wad +exec script.txt", "timelimit 0.01"),
        ("-file mod.wad -exec script.txt", "timelimit 0.01"),
    ],
)
def test_a_trusted_script_is_obeyed_until_it_changes(cfg, folder, arguments, script):
    (folder / "script.txt").write_text(script + "\n")
    config = cfg(f"game_args = {arguments}")
    with trusting():
        probe(config)
    probe(config)
    steps = episode(config)
    assert health(config) == 61 and len(steps) == 5 and steps[-1][2:] == (False, True)
    (folder / "script.txt").write_text(script + "5\n")
    with pytest.raises(InputError, match=r"script\.txt = .*--trust"):
        probe(config)


def test_a_trusted_config_is_read_and_never_rewritten(cfg, folder):
    (folder / "engine.ini").write_text(settings := "[Doom.ConsoleVariables]\nr_fakecontrast=0\n")
    lines = "episode_timeout = 4\n"
    ((plain, *_),) = episode(cfg(lines))
    ((flat, *_),) = episode(cfg(f"{lines}game_args = -config engine.ini"))
    assert not np.array_equal(flat, plain) and (folder / "engine.ini").read_text() == settings


@pytest.mark.parametrize("arguments", ['"-host" 1', "-connect", "@script.txt"])
def test_multiplayer_is_refused_even_with_trust(cfg, folder, arguments):
    (folder / "script.txt").write_text("-HOST 1")
    with trusting(), pytest.raises(InputError, match="multiplayer"):
        probe(cfg(f"game_args = {arguments}"))


@pytest.mark.parametrize(
    "line",
    [
        "doom_scenario_path = alias.wad",
        "game_args = -file alias.wad",
        "game_args = -file alias.pk3",
        "game_args = -file nested.pk3",
        "game_args = -file keyconf.txt",
        'game_args = -file "more mods"',
        "game_args = -file loading.wad",
        "game_args = -file compressed.wad",
        "game_args = -file unread.pk7",
    ],
)
def test_a_mod_that_can_reach_the_console_needs_trust(cfg, folder, line):
    (folder / "alias.wad").write_bytes(wad((b"KEYCONF", ALIAS)))
    pk3(folder / "alias.pk3", {"filter/doom/KeyConf.txt": ALIAS})
    pk3(folder / "nested.pk3", {"inner.wad": wad((b"keyconf", ALIAS))})
    (folder / "keyconf.txt").write_bytes(ALIAS)
    (folder / "more mods" / "keyconf").write_bytes(ALIAS)
    (folder / "loading.wad").write_bytes(wad((b"GAMEINFO", b'LOAD = "alias.wad"')))
    (folder / "compressed.wad").write_bytes(wad((b"\xcbEYCONF", b"\1\0\0")))
    (folder / "unread.pk7").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(40))
    with pytest.raises(InputError, match="add --trust"):
        probe(cfg(line))


def test_a_maps_name_cannot_carry_a_command(cfg, folder):
    name = "map01;logfile written"
    pk3(folder / "named.pk3", {f"{name}.txt": b""})
    with pytest.raises(InputError, match="not the name of a map"):
        probe(cfg(f"doom_scenario_path = named.pk3\ndoom_map = {name}"))


def test_a_path_that_the_engine_reads_as_another_is_refused(cfg, folder):
    (folder / "more mods\\a mod.wad").write_bytes(BASIC)
    with pytest.raises(InputError, match="misreads"):
        probe(cfg("doom_scenario_path = more mods\\a mod.wad"))


def test_a_cfg_chooses_neither_the_program_nor_where_its_settings_are_saved(cfg, folder):
    (program := folder / "program").write_text(f"#!/bin/sh\ntouch '{folder}/ran'\n")
    program.chmod(0o755)
    probe(cfg(f"vizdoom_path = {program}\ndoom_config_path = {folder}/saved.ini"))
    assert not (folder / "ran").exists() and not (folder / "saved.ini").exists()

"""A .cfg's engine arguments on the real engine: their files, their time limit, and trust."""

import os
import shutil
import struct
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import vizdoom

from playfield.actors.config import EnvConfig
from playfield.actors.envs.doom.env import DoomEnv
from playfield.actors.envs.make import make_envs, probe
from playfield.replay.common.errors import InputError
from playfield.replay.common.trust import trusting

BUNDLED = Path(vizdoom.scenarios_path)
BASIC = (BUNDLED / "basic.wad").read_bytes()
START = """doom_scenario_path = basic.wad
living_reward = -1
available_buttons = { MOVE_LEFT }
available_game_variables = { HEALTH AMMO2 }
"""
HEADER = b"Patch File for DeHackEd v3.0\nDoom version = 21\nPatch format = 6\n\n"
HEALTH = b"Misc 0\nInitial Health = 61\n\n"
ALIAS = b'alias viz_override_player "logfile written"\n'


def wad(*lumps):
    body, directory = b"", b""
    for name, content in lumps:
        directory += struct.pack("<II8s", 12 + len(body), len(content), name)
        body += content
    return struct.pack("<4sII", b"PWAD", len(lumps), 12 + len(body)) + body + directory


def pk3(path, entries):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def basic_lumps():
    count, start = struct.unpack_from("<4xII", BASIC)
    entries = struct.iter_unpack("<II8s", BASIC[start : start + 16 * count])
    return [(name, BASIC[at : at + size]) for at, size, name in entries]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a scenario and its mods. It has a space in its name and is not the working folder."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my maps"
    (folder / "more mods" / "unpacked").mkdir(parents=True)
    mod = wad((b"DEHACKED", HEADER + HEALTH))
    contents = {
        "basic.wad": BASIC,
        "mod.wad": mod,
        "more mods/a mod.wad": mod,
        "more mods/unpacked/dehacked.txt": HEADER + HEALTH,
        "other.wad": wad((b"DEHACKED", HEADER + b"Misc 0\nInitial Health = 12\n\n")),
        "patch.deh": HEADER + HEALTH,
        "patch.bex": HEALTH,
        "including.deh": HEADER + b"include patch.deh\n",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    pk3(folder / "mod.pk3", {"dehacked.txt": HEADER + HEALTH})
    return folder


@pytest.fixture
def cfg(folder):
    def write(lines, encoding="utf-8"):
        (folder / "mine.cfg").write_bytes((START + lines).encode(encoding))
        return EnvConfig(env=str(folder / "mine.cfg"))

    return write


def health(config):
    with closing(DoomEnv(config)) as env:
        return env.reset(seed=0)[0]["variables"][0]


def episode(config, action=0):
    """Return the steps of one episode as (screen, reward, terminated, truncated)."""
    with closing(DoomEnv(config)) as env:
        env.reset(seed=0)
        steps = []
        while not steps or not any(steps[-1][2:]):
            obs, *outcome, _ = env.step(action)
            steps.append((obs["screen"], *outcome))
            assert len(steps) < 2000
        return steps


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


def test_the_protocol_names_files_and_a_time_limit_only_where_there_are_any(cfg):
    plain = probe(cfg("game_args = +sv_cheats 1 +timelimit 0"))[0].protocol
    full = probe(cfg("game_args = -file mod.wad -deh patch.deh +timelimit 0.1"))[0].protocol
    added = {"files": ["mod.wad", "patch.deh"], "time_limit_tics": 210}
    assert full == plain | added | {"max_episode_steps": 53} and not added.keys() & plain.keys()


@pytest.mark.parametrize(
    ("lines", "tics"),
    [
        ("game_args += +timelimit 0.1", 209),  # 210 tics, and the first has passed at the start
        ("game_args += +timelimit 0.03", 61),  # the engine rounds 63 down to 62
        ("game_args += +SET TimeLimit .1", 209),
        ("game_args += -timer 0.1", 209),
        ("game_args += -timer 0.05 -timer 0.2 +timelimit 0.1", 104),
        ("game_args += +timelimit 5 +timelimit 0.1", 209),
        ("game_args += +timelimit 0.1\nepisode_timeout = 300", 209),
        ("game_args += +timelimit 0.1\nepisode_timeout = 209", 209),
        ("game_args += +timelimit 0.1\nepisode_start_time = 50", 160),
        ("game_args += +timelimit 0.1\nepisode_start_time = 50\nepisode_timeout = 180", 160),
    ],
)
def test_a_time_limit_plays_as_the_same_time_out_does(cfg, lines, tics):
    limited = episode(cfg(lines))
    assert limited[-1][2:] == (False, True) and sum(step[1] for step in limited) == -tics
    timed_out = episode(cfg(f"{lines}\ngame_args =\nepisode_timeout = {tics}"))
    np.testing.assert_equal(limited, timed_out)


def test_an_earlier_time_out_comes_first(cfg):
    config = cfg("game_args = +timelimit 0.1\nepisode_timeout = 30")
    assert sum(step[1] for step in episode(config)) == -30
    assert probe(config)[0].protocol["time_limit_tics"] == 210


def test_a_deathmatch_is_truncated_in_every_episode(cfg, folder):
    shutil.copy(BUNDLED / "cig.wad", folder / "basic.wad")
    with closing(make_envs(cfg("game_args = -deathmatch +timelimit 0.02"), [0])) as envs:
        steps = [envs.step(np.zeros(1)) for _ in range(36)]  # 41 tics are a reset and 11 steps
    assert [t for t, step in enumerate(steps) if step.truncated[0]] == [11, 23, 35]
    assert not any(step.terminated[0] for step in steps)


@pytest.mark.parametrize(("scenario", "action"), [("defend_the_center", 0), ("basic", 1)])
def test_death_or_the_levels_end_on_the_last_tic_is_a_termination(cfg, folder, scenario, action):
    shutil.copy(BUNDLED / f"{scenario}.wad", folder / "basic.wad")
    # Shots that spread this widely hit the monster wherever it stands.
    shooter = (
        b"actor Wide : Pistol { states { Fire: PISG A 9\n"
        b"PISG A 4 A_FireBullets(60, 0, 500, 5)\ngoto Ready } }\n"
        b'actor Shooter : DoomPlayer { Player.StartItem "Wide"\nPlayer.StartItem "Clip", 50 }'
    )
    classes = b"clearplayerclasses\naddplayerclass Shooter\n"
    (folder / "wide.wad").write_bytes(wad((b"DECORATE", shooter), (b"KEYCONF", classes)))
    lines = "available_buttons = { ATTACK }\ngame_args = -file wide.wad"

    def play(tics):
        config = cfg(f"{lines} +timelimit {(1 + tics + 0.5) / 2100}")
        steps = episode(config.model_copy(update={"frame_skip": 1}), action)
        return len(steps), steps[-1][2]

    end, terminated = play(1900)
    assert terminated and end < 1900
    assert play(end) == (end, True) and play(end - 1) == (end - 1, False)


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
    from playfield.actors.envs.doom import harmless, scenario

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

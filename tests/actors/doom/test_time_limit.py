"""The engine's time limit truncates an episode as a time-out does."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from playfield.actors.envs.make import make_envs, probe

from doom_mods import BUNDLED, episode, wad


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

"""On the real engine."""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import vizdoom

from playfield.actors.config import EnvConfig
from playfield.actors.envs.doom import engine, scenario
from playfield.actors.envs.doom.env import DoomEnv
from playfield.actors.envs.interfaces import Step
from playfield.actors.envs.make import make_envs
from playfield.replay.common.errors import InputError

from helpers import ROOT

BUNDLED = Path(vizdoom.scenarios_path)
BASIC = (BUNDLED / "basic.cfg").read_text()


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Makes envs from an empty folder, and checks that they leave nothing anywhere."""
    for name in ("cwd", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    with ExitStack() as stack:
        yield lambda env="doom/basic", seeds=(0,), **settings: stack.enter_context(
            closing(make_envs(EnvConfig(env=str(env), **settings), seeds))
        )
    assert not engines() and not os.listdir(tmp_path / "cwd") + os.listdir(tmp_path / "tmp")


@pytest.fixture
def own_cfg(tmp_path):
    def write(text, encoding="utf-8"):
        (folder := tmp_path / "my maps").mkdir(exist_ok=True)
        shutil.copy(BUNDLED / "basic.wad", folder)
        (folder / "Mine.CFG").write_bytes(text.encode(encoding))
        return folder / "Mine.CFG"

    return write


def engines(pid=None):
    children = psutil.Process(pid).children()
    return [each for each in children if each.name() == "vizdoom" and each.status() != "zombie"]


def play(envs, actions):
    return Step(*map(np.stack, zip(*(envs.step(np.atleast_1d(a)) for a in actions), strict=True)))


@pytest.mark.parametrize("skip", [4, 7])
def test_a_time_out_is_a_truncation_with_a_real_last_frame(start, skip):
    envs, steps = start(frame_skip=skip), -(-300 // skip)
    played = play(envs, [1 + t // 3 % 2 for t in range(steps + 2)])
    assert played.truncated[:, 0].nonzero()[0].tolist() == [steps] and not played.terminated.any()
    assert played.score[steps, 0] == -300 and played.first[steps + 1, 0]  # -1 for each tic
    before, last = envs.spec.obs.unpack(played.frame[steps - 1 : steps + 1, 0])["screen"]
    assert last.mean() > 20 and not np.array_equal(before, last)
    assert envs.spec.protocol["max_episode_steps"] == steps
    assert envs.spec.protocol["buttons"] == ["MOVE_LEFT", "MOVE_RIGHT", "ATTACK"]
    assert envs.spec.protocol["variables"] == ["AMMO2"]


def test_death_is_a_termination_and_the_variables_show_it(start):
    envs = start("doom/defend_the_center")
    played = play(envs, [0] * 200)
    end = played.terminated[:, 0].argmax()
    ammo, health = envs.spec.obs.unpack(played.frame[: end + 1, 0])["variables"].T
    assert (ammo[0], health[0], played.reward[end, 0]) == (26, 100, -1) and health[-1] <= 0


def test_seeds_decide_the_games_and_each_engine_has_its_own_folder(start):
    frames = play(start(seeds=(0, 1, 0)), [[3, 3, 3]] * 90).frame
    assert np.array_equal(frames[:, 0], frames[:, 2])
    assert not np.array_equal(frames[:, 0], frames[:, 1])
    assert len({each.cwd() for each in engines()} - {os.getcwd()}) == 3


def test_depth_labels_colour_and_resolution(start):
    options = {"doom_depth": True, "doom_labels": True, "doom_resolution": "320x240"}
    envs = start(grayscale=False, frame_size=64, **options)
    views = envs.spec.obs.unpack(play(envs, [0]).frame[0, 0])
    shapes = {"screen": (3, 64, 64), "depth": (1, 64, 64), "labels": (1, 64, 64), "variables": (1,)}
    assert {name: view.shape for name, view in views.items()} == shapes
    assert len(np.unique(views["labels"])) == 4  # walls, floor, monster and gun; no blends
    assert views["depth"][0, 29, 5] > views["depth"][0, 60, 5]  # the wall lies beyond the floor


@pytest.mark.parametrize(
    "name",
    sorted(
        {path.stem for path in BUNDLED.glob("*.cfg")}
        - {"cig", "multi", "multi_duel", "doom", "doom2"}
    ),
)
def test_every_bundled_single_player_scenario_plays(start, name):
    envs = start(f"doom/{name}")
    played = play(envs, np.random.default_rng(0).integers(envs.spec.num_actions, size=12))
    assert len(np.unique(played.frame[:, 0], axis=0)) > 1


def test_button_combinations():
    def actions(env, most):
        return scenario.actions(scenario.load(EnvConfig(env=env)), most)

    single = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert actions("doom/basic", 1) == single
    assert actions("doom/basic", 3) == [*single, [1, 0, 1], [0, 1, 1]]  # never left with right
    assert sorted({action[-1] for action in actions("doom/deathmatch", 2)}) == [-5, 0, 5]
    with pytest.raises(InputError, match="over 4,096 actions"):
        actions("doom/deathmatch", 8)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (BASIC, "utf-8"),
        (BASIC.partition("location\n")[2].replace("\n", "\r\n\r\n"), "utf-8-sig"),
        ("# caf\xe9\n" + BASIC.upper().replace("BASIC.WAD", "basic.wad"), "cp1252"),
        (BASIC + "window_visible = true\nmode = ASYNC_SPECTATOR\nscreen_format = GRAY8", "utf-8"),
    ],
    ids=["plain", "crlf-bom", "upper-case", "windowed"],
)
def test_a_users_cfg_plays_the_same_however_it_was_saved(start, own_cfg, text, encoding):
    path = os.path.relpath(own_cfg(text, encoding))
    ours, theirs = (play(start(env), [0, 1, 3, 2, 3]) for env in ("doom/basic", path))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("doom_scenario_path = gone.wad", "gone.wad, which"),
        ("doom_game_path = doom2.wad", "doom2.wad, which"),
        ("doom_scenario_path = Mine.CFG", "not a whole .wad"),
        ("doom_game_path = basic.wad", "needs a whole game"),
        ("doom_map = nowhere", "names the map nowhere"),
        ("living_rewrd = 3", "Unsupported key: living_rewrd in line #42"),
        ("available_buttons = { JUMPP }", "jumpp"),
        ("available_buttons = {}", "no available_buttons"),
        ("game_args = -host 2", "multiplayer"),
    ],
)
def test_a_broken_scenario_gets_one_line(own_cfg, tmp_path, line, message):
    flags = ["--algo=a2c", "--inline", "--env", own_cfg(BASIC + line)]
    done = subprocess.run(
        [sys.executable, ROOT / "launch.py", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stdout == "" and done.stderr.count("\n") == 1
    assert message in done.stderr and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "doom/defend_center"}, "nearest is 'doom/defend_the_center'"),
        ({"env": "doom/multi_duel"}, "multiplayer"),
        ({"env": "gone.cfg"}, "gone.cfg: No such file"),
        ({"env": "mine.wad"}, "give the .cfg"),
        ({"doom_resolution": "160x121"}, "nearest is '160x12"),
    ],
)
def test_bad_names(start, settings, message):
    with pytest.raises(InputError, match=message):
        start(**settings)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
@pytest.mark.parametrize("age", [5, 76])  # in an episode, and before a reset
def test_a_crashed_or_frozen_engine_is_restarted_and_its_neighbour_plays_on(
    start, monkeypatch, fault, age
):
    monkeypatch.setattr(engine, "FROZEN_SECONDS", 3)
    envs = start(seeds=(0, 1))
    play(envs, [[0, 0]] * age)
    victim, neighbour = sorted(engines(), key=psutil.Process.create_time)
    victim.send_signal(fault)
    after = play(envs, [[0, 0]] * 3)
    assert after.first[0].tolist() == [True, age == 76]
    assert after.score[:, 0].tolist() == [0, -4, -8] and not after.terminated.any()
    assert neighbour in engines() and len(engines()) == 2 and not victim.is_running()


def test_a_slow_start_is_no_loss(start, monkeypatch):
    chdir = engine.chdir
    monkeypatch.setattr(engine, "chdir", lambda folder: time.sleep(0.2) or chdir(folder))
    assert play(start(), [0, 0]).score[:, 0].tolist() == [0, -4]


def test_a_crash_in_every_start_is_named(start, monkeypatch):
    monkeypatch.setattr(
        DoomEnv,
        "_observe",
        lambda _, game: game.send_game_command("quit") or game.advance_action(9),
    )
    with pytest.raises(Exception, match=r"engine crashed.*10 episodes in a row"):
        play(start(), [0])


@pytest.mark.parametrize("when", ["starting", "playing"])
def test_nothing_outlives_a_killed_owner(tmp_path, when):
    code = (
        "import time, numpy; from playfield.actors.envs.make import *\n"
        "envs = make_envs(EnvConfig(env='doom/basic'), [0, 1]); envs.step(numpy.zeros(2))\n"
        "print(flush=True); time.sleep(600)"
    )
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=env, stdout=-1) as owner:
        if when == "playing":
            owner.stdout.readline()
        while not (running := [e for e in engines(owner.pid) if "+viz_instance_id" in e.cmdline()]):
            assert owner.poll() is None
            time.sleep(0.01)
        ids = [each.cmdline()[each.cmdline().index("+viz_instance_id") + 1] for each in running]
        while when == "starting" and not Path(f"/dev/shm/ViZDoomSM{ids[0]}").exists():
            if select.select([owner.stdout], [], [], 0.001)[0]:  # the file has come and gone
                break
        owner.kill()

    def left():
        alive = [each for each in running if each.is_running() and each.status() != "zombie"]
        shared = [path for name in ids for path in Path("/dev/shm").glob(f"*{name}")]
        return alive + shared + os.listdir(tmp_path)

    deadline = time.monotonic() + 30
    while left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left()

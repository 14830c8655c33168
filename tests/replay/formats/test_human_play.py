"""Atari-HEAD and the Grand Challenge, on logs that the emulator itself writes here."""

import io
import shutil
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import ale_py
import cv2
import numpy as np
import pytest

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_envs
from playfield.replay.datasets.dataset import DatasetFolder, Selection
from playfield.replay.datasets.formats import archives, palettes

from helpers import ROOT, read_dataset
from tiny import TINY_DT, TINY_STYLES

REAL = ROOT.parent / "shared" / "data" / "atari-head"
HEADER = "frame_id,episode_id,score,duration(ms),unclipped_reward,action,gaze_positions"
INVADERS = "SpaceInvadersNoFrameskip-v4"


def png(shade):
    return cv2.imencode(".png", np.full((210, 160, 3), shade, np.uint8))[1].tobytes()


def write_trial(folder, number, rows, screens=None, packed=False):
    """`rows` are (episode, score, reward, action). Screenshot i is of shade i by default."""
    stem, folder = f"{number}_RZ_77_Aug-10-14-52-42", Path(folder)
    (folder / stem).mkdir(parents=True)
    lines = [
        f"RZ_77_{i},{episode},{score},50,{reward},{action},{'80.5,99.1,' * (i % 3) or 'null'}"
        for i, (episode, score, reward, action) in enumerate(rows, 1)
    ]
    (folder / f"{stem}.txt").write_text("\n".join([HEADER, *lines, ""]))
    for i, screen in enumerate(screens or map(png, range(1, len(rows) + 1)), 1):
        (folder / stem / f"RZ_77_{i}.png").write_bytes(screen)
    if packed:
        shutil.make_archive(str(folder / stem), "bztar", folder, stem)
        shutil.rmtree(folder / stem)
    return folder / f"{stem}.txt"


def write_trajectory(root, game, number, rows, screens, first=0):
    """`rows` are (reward, terminal, action)."""
    table, shots = Path(root, "trajectories", game), Path(root, "screens", game, str(number))
    table.mkdir(parents=True, exist_ok=True)
    lines = [f"{i}, {r},  {10 * i}, {end}, {a} " for i, (r, end, a) in enumerate(rows)]
    text = "\n".join([f"db traj id : {number}", "frame,reward,score,terminal, action", *lines])
    (table / f"{number}.txt").write_text(text)
    for i, screen in enumerate(screens, first):
        shots.mkdir(parents=True, exist_ok=True)
        (shots / f"{i}.png").write_bytes(screen)
    return table / f"{number}.txt"


def shades(path="data"):
    return [(frames[:, 0].tolist(), *rest) for frames, *rest in read_dataset(path)]


ROWS = [(0, 5, 0, 1), (0, 5, 2, 3), (0, 7, 0, 3), (0, 7, 1, "null")]
ROWS += [("null", "null", "null", "null")] * 4 + [(0, 8, 0, 17), (0, 9, 4, 2)]
ROWS += [(1, 0, 1, 4)] * 5 + [("null",) * 4]
STEPS = [([1, 5, 9, 10], [3, 3, 17], [3, 0, 4], True), ([11, 15, 15], [4, 4], [4, 1], False)]


@cache
def emulated():
    """Actions, and the emulator's screen before each of their frames and the reward after."""
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(ale_py.roms.get_rom_path("space_invaders"))
    ale.reset_game()
    actions, log = np.array([11] * 62 + [4, 17, 0, 3, 12, 12]), []
    for action in actions.repeat(4).tolist():
        log.append((ale.getScreenRGB()[..., ::-1].copy(), action, ale.act(action)))
    return actions, log


@pytest.mark.parametrize(
    ("name", "flags"),
    [("atari-head", ()), ("atari-head", ("--no-grayscale",)), ("grand-challenge", ())],
)
def test_training_gets_the_frames_that_play_does(cli, name, flags):
    actions, log = emulated()
    images = [screen for screen, _, _ in log]
    if name == "grand-challenge":
        other = np.zeros((2**24, 3), np.uint8)
        other[palettes.colors(palettes.ALE) @ [1, 256, 65536]] = palettes.colors(palettes.JAVATARI)
        images = [other[image @ [1, 256, 65536]] for image in images]
    screens = [cv2.imencode(".png", image)[1].tobytes() for image in images]
    if name == "atari-head":
        write_trial("space_invaders", 1, [(0, 0, r, a) for _, a, r in log], screens)
    else:
        write_trajectory(
            "space_invaders", "spaceinvaders", 1, [(r, 0, a) for _, a, r in log], screens
        )
    assert cli("import", name, "space_invaders", "--out=data", *flags)[::2] == (0, "")

    ((frames, taken, rewards, _),) = read_dataset("data")
    config = EnvConfig(**DatasetFolder(Path("data")).header.env | {"max_noops": 0})
    envs = make_envs(config, [0])
    played = [envs.step(np.array([action])) for action in (0, *actions)]
    assert (config.env, taken) == (INVADERS, actions.tolist())
    assert rewards == [step.reward[0] for step in played[1:]] and sum(rewards) > 0
    gaps = frames[1:-1].astype(int) - np.concatenate([step.frame for step in played[1:-1]])
    assert not gaps.any()


def test_every_colour_is_mapped_to_ales():
    theirs = np.ascontiguousarray(palettes.colors(palettes.JAVATARI)[None])
    np.testing.assert_equal(palettes.from_javatari(theirs)[0], palettes.colors(palettes.ALE))


def resave(table):
    """As a spreadsheet would."""
    rows = [line.split(",") for line in table.read_text().upper().splitlines()]
    lines = [",".join(f'"{cell}"' for cell in row) + "," * (14 - len(row)) for row in rows]
    table.write_bytes(
        ("\r\n,,,\r\n".join(lines).replace('"3"', "3.0") + "\r\n\r\n").encode("utf-8-sig")
    )


@pytest.mark.parametrize("form", ["folder", "tar", "zip", "resaved", "half unpacked"])
def test_a_trial_gives_the_same_steps_in_any_form(cli, form):
    table, source = write_trial("qbert/highscore", 9, ROWS, packed=form != "folder"), "qbert"
    if form == "resaved":
        resave(table)
    if form == "half unpacked":
        table.with_suffix("").mkdir()
        (table.with_suffix("") / "RZ_77_1.png").write_bytes(png(1))
    if form == "zip":
        source = shutil.make_archive("Qbert", "zip", "qbert")
    code, stdout, _ = cli("import", "atari-head", source, "--out=data")
    assert code == 0 and "skipped 5 unknown actions" in stdout and "no meta_data.csv" in stdout
    assert shades() == STEPS
    entries = [each.entry for each in DatasetFolder(Path("data")).split(Selection())[0]]
    assert [(e.score, e.name[-4:]) for e in entries] == [(9, "2 #1"), (0, "2 #2")]
    assert {path.name for path in Path("data").iterdir()} == {"dataset.json", "episodes"}


def test_chains_are_held_out_whole_and_the_data_trains_both_algorithms(cli):
    for number in (30, 4, 5, 20, 6):
        write_trial("all/game", number, ROWS[:4])
    shutil.rmtree(write_trial("all/game", 7, ROWS).with_suffix(""))
    meta = "GameName,trial_id,load_trial\r\nqbert, 5,0\r\nqbert_highscore,30, 20\r\nqbert,20,5\r\n"
    Path("all/meta_data.csv").write_text(meta)
    assert (
        "1 trials with no screenshots" in cli("import", "atari-head", "all/game", "--out=data")[1]
    )
    _, held_out = DatasetFolder(Path("data")).split(Selection(hold_out_every=2))
    assert [each.entry.name.split("_")[0] for each in held_out] == ["5", "20", "30"]
    for number, algo in enumerate((TINY_DT, TINY_STYLES)):
        flags = "--dataset=data", "--inline", "--steps=2", "--eval-episodes=0", f"--out=run{number}"
        assert cli(*algo, *flags)[::2] == (0, "")


@pytest.mark.parametrize("form", ["folder", "from 1", "resaved", "gztar", "zip"])
def test_the_grand_challenge_gives_the_same_steps_in_any_form(cli, form):
    greys = [png(shade) for shade in (0x00, 0x40, 0x40, 0x6C, 0x90, 0xB0, 0xC8)]
    rows = [(0, False, 1), (1, False, 2), (2, False, 2), (0, False, 0), (0, 0, 5), (4, True, 5)]
    for number in (10, 2):
        table = write_trajectory(
            "top/v2", "revenge", number, rows, greys[: 5 + (number == 2)], form == "from 1"
        )
    write_trajectory("top/v2", "revenge", 3, rows, [])
    write_trajectory("top/v2", "qbert", 1, rows, greys)
    if form == "resaved":
        resave(table)
    source = shutil.make_archive("all", form, "top") if form in ("gztar", "zip") else "top"
    assert (
        "holds montezuma_revenge, qbert"
        in cli("import", "grand-challenge", source, "--out=data")[2]
    )
    env = "--env=MontezumaRevengeNoFrameskip-v4"
    stdout = cli("import", "grand-challenge", source, "--out=data", env)[1]
    assert "1 trajectories with no screenshots" in stdout and "1 rows with no screenshot" in stdout
    assert shades() == [
        ([0, 0x8E, 0xAA], [2, 5], [3, 4], True),
        ([0, 0x8E, 0x8E], [2, 5], [3, 0], False),
    ]


@pytest.mark.parametrize("separator", ["\t", ";"])
def test_a_table_may_be_sorted_and_copied_and_all_that_is_left_out_is_counted(cli, separator):
    table = write_trial("qbert", 1, [*ROWS[:-1], *[(1, 0, 0, 0)] * 3])
    header, *lines = table.read_text().replace(",", separator).splitlines()
    table.write_text("\n".join([header, *sorted(lines[:-3]), separator.join(["null"] * 7)]))
    for copy in (f"{table.stem} (1).txt", f"{table.stem}.csv"):
        table.with_name(copy).touch()
    write_trial("qbert", 2, ROWS, packed=True).unlink()
    stdout = cli("import", "atari-head", "qbert", "--out=data")[1]
    assert "2 second tables, 1 trials with no table, 3 frames with no row" in stdout
    assert shades() == STEPS


def test_a_missing_screenshot_cuts_the_game(cli):
    (write_trial("qbert", 1, [(0, 0, 1, 2)] * 9).with_suffix("") / "RZ_77_4.png").unlink()
    assert "1 rows with no screenshot" in cli("import", "atari-head", "qbert", "--out=data")[1]
    assert shades() == [([1, 3], [2], [3], False), ([5, 9, 9], [2, 2], [4, 1], False)]


@pytest.mark.parametrize("entry", ["../../../out.png", "a/../../../../out.png", "{here}/out.png"])
def test_no_entry_lands_outside_its_folder(refuses, cli, entry):
    entry = entry.format(here=Path.cwd())
    with zipfile.ZipFile("qbert.zip", "w") as zipped:
        zipped.writestr(entry, b"x")
    refuses("import", "atari-head", "qbert.zip", "--out=data", naming="leads out of its folder")
    link = tarfile.TarInfo("screens/qbert")
    link.type, link.linkname = tarfile.SYMTYPE, str(Path.cwd())
    with tarfile.open("links.tar", "w") as tar:
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("screens/qbert/out.png"), io.BytesIO())
    refuses("import", "grand-challenge", "links.tar", "--out=data", naming="no trajectories/GAME")


def test_bad_input(refuses, monkeypatch):
    head = "import", "atari-head", "qbert", "--out=data"
    refuses(*head, naming="cannot unpack qbert")
    Path("qbert").mkdir()
    refuses(*head, naming="no trial's table")
    table = write_trial("qbert", 1, ROWS, packed=True)
    refuses(*head, f"--env={INVADERS}", naming="holds qbert, and not space_invaders")
    refuses(*head, "--env=CartPole-v1", naming="should be an Atari id")
    refuses(*head, "--frame-size=5", naming="frame_size")
    refuses("import", "minari", "qbert", "--out=data", "--frame-size=64", naming="not a setting")
    text = table.read_text()
    for old, new, problem in (
        (",17,", ",18,", "line 10: action is 18"),
        (",4,2,", ",nan,2,", "line 11: unclipped_reward is 'nan'"),
        ("action", "move", "should have the columns"),
        (text, "", "should have the columns"),
        (text, HEADER, "no whole episode"),
    ):
        table.write_text(text.replace(old, new))
        refuses(*head, naming=problem)
    table.write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MAX_FILES", 3)
        refuses(*head, naming="or 3 files")
    archive = table.with_suffix(".tar.bz2")
    archive.write_bytes(archive.read_bytes()[:-30])
    refuses(*head, naming=archive.name)
    shutil.rmtree("qbert")
    write_trial("game", 1, ROWS[:1], [png(0)[:20]])
    refuses("import", "atari-head", "game", "--out=data", naming="does not name its game")
    refuses(
        "import", "atari-head", "game", "--out=data", "--env=ALE/Qbert-v5", naming="RZ_77_1.png of"
    )


@pytest.mark.skipif(not REAL.exists(), reason="needs the sample of Atari-HEAD")
def test_real_screenshots_look_as_the_emulator_does(cli):
    """The sample has no table of actions, so one is made for its twelve frames."""
    shutil.copytree(REAL, "sample", copy_function=shutil.copyfile)
    Path("sample").chmod(0o755)
    rows = [f"RZ_2394668_{i},null,null,50,0,0,null" for i in range(1, 13)]
    Path("sample/52_RZ_2394668_Aug-10-14-52-42.txt").write_text("\n".join([HEADER, *rows]))
    assert (
        "of ms_pacman, and skipped nothing"
        in cli("import", "atari-head", "sample", "--out=data")[1]
    )
    ((frames, *_),) = read_dataset("data")
    envs = make_envs(EnvConfig(env="MsPacmanNoFrameskip-v4", max_noops=0), [0])
    played = np.concatenate([envs.step(np.zeros(1, int)).frame for _ in frames])
    assert (np.abs(frames.astype(int) - played) <= 1).mean() > 0.98

"""`resume` destroys nothing, repeats nothing and leaves other runs alone. These runs are inline."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from playfield.cluster.backends.backend import Resources
from playfield.cluster.driver.loop import Driver
from playfield.cluster.run.folder import RunFolder
from playfield.learners.dt_rwkv.config import PRESETS
from playfield.replay.common.stores import LocalStore
from playfield.replay.datasets.dataset import DatasetFolder

from helpers import read_dataset
from tiny import TINY, TINY_A2C, TINY_CURIOSITY, TINY_DT, TINY_STYLES

RUN = RunFolder(Path("run"))
QUIET = ("--inline", "--no-video", "--out=run", "--eval-episodes=2", "--eval-every-steps=0")
POLE = (*TINY, *QUIET, "--env=CartPole-v1")


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in LocalStore(Path(folder)).sizes()}


def evaluated(run=RUN):
    return [row["eval_env_steps"] for row in run.metrics() if "eval_score" in row]


def stop_soon(patch):
    patch.setattr(Driver, "_on_collected", lambda *_: signal.raise_signal(signal.SIGUSR1))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_that_was_killed_records_new_games(cli, is_saved):
    assert cli(*POLE, "--steps=400", "--record=data")[0] == 0
    if is_saved:
        assert cli("resume", "run", "--steps=800")[0] == 0
    shutil.rmtree(RUN.checkpoint().path)  # as a kill before that save leaves it
    for name in ("summary.json", "checkpoints/best.json"):
        Path("run", name).unlink()
    before = len(read_dataset("data"))
    code, stdout, _ = cli("resume", "run")
    assert code == 0 and ("starts over" in stdout) != is_saved
    assert RUN.summary()["env_steps"] >= 400 * (1 + is_saved)  # the budget that was last given
    openings = [frames[0].tobytes() for frames, *_ in read_dataset("data")]
    assert len(set(openings)) == len(openings) > before


def test_the_last_games_are_played_to_their_ends(cli):
    flags = ("--env=awkward:Quiz-v0", "--steps=405", "--record=data")
    assert cli(*TINY, *QUIET, *flags)[0] == 0
    facts = json.loads(cli("inspect", "data", "--json")[1])
    assert (facts["unfinished"], set(facts["lengths"])) == (0, {10})
    assert 0 <= facts["steps"] - RUN.summary()["env_steps"] < 4 * 10


def test_the_games_of_a_stopped_run_are_kept_with_no_return(cli, monkeypatch):
    with monkeypatch.context() as patch:
        stop_soon(patch)
        assert cli(*TINY, *QUIET, "--env=fixtures:Tally-v0", "--record=data", "--steps=999")[0]
    facts = json.loads(cli("inspect", "data", "--json")[1])
    assert (facts["episodes"], facts["unfinished"], facts["unfinished_steps"]) == (8, 4, 4 * 6)
    assert len(facts["returns"]) == 8
    flags = ("--dataset=data", "--env=fixtures:Tally-v0", "--steps=1", "--hold-out-every=0")
    assert "Dataset: 8 episodes" in cli(*TINY_DT, *QUIET, *flags, "--out=dt")[1]
    assert "Dataset: 12 episodes" in cli(*TINY_STYLES, *QUIET, *flags, "--out=styles")[1]
    assert Path("styles/episodes.csv").read_text().count(",6,,") == 4


def test_a_checkpoint_keeps_its_own_evaluation_and_final_report(cli):
    assert cli(*POLE, "--steps=400")[0] == 0
    # On Ray an evaluation ends while training goes on, and is logged with that later position.
    *rows, last = RUN.metrics()
    late = last | {name: last[name] + 5 for name in ("seconds", "env_steps", "updates")}
    RUN.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in [*rows, late]))
    summary = RUN.summary()
    assert cli("resume", "run", "--steps=800")[0] == 0
    assert evaluated() == [summary["env_steps"], RUN.summary()["env_steps"]]
    assert [json.loads(p.read_text()) for p in RUN.path.glob("history/*/summary.json")] == [summary]


def test_what_came_after_a_checkpoint_is_set_aside_and_can_be_taken_up_again(cli):
    assert cli(*POLE, "--steps=400")[0] == 0
    assert cli("resume", "run", "--steps=900")[0] == 0
    rows, (first, second) = list(RUN.metrics()), evaluated()
    assert cli("resume", "run", "--checkpoint=000001", "--steps=600")[0] == 0
    assert evaluated()[0] == first and second not in evaluated()
    (kept,) = RUN.path.glob("checkpoints/metrics-abandoned-*.jsonl")
    assert list(map(json.loads, kept.read_text().splitlines())) == rows

    (aside,) = RUN.path.glob("checkpoints/000002-abandoned-*")
    choice = "run", "--checkpoint", aside.name
    assert json.loads(cli("eval", *choice, "--json")[1])["env_steps"] == second
    assert cli("resume", *choice, "--steps=1200")[::2] == (0, "")
    assert list(RUN.metrics())[: len(rows)] == rows and evaluated()[2] >= 1200
    assert aside.exists() and len(list(RUN.path.glob("checkpoints/0*-abandoned-*"))) == 3


@pytest.mark.parametrize("algo", [TINY, TINY_CURIOSITY], ids=["rainbow", "curiosity"])
def test_a_copy_leaves_the_originals_dataset_alone_and_a_moved_run_keeps_it(cli, refuses, algo):
    assert cli(*algo, *QUIET, "--steps=700", "--record=data")[0] == 0
    shutil.copytree("run", "copy")
    before = contents("data")
    refuses("resume", "copy", "--steps=900", "--record=data", naming="records there")
    for steps in (900, 1100):
        assert cli("resume", "copy", "--steps", steps)[::2] == (0, "")
    assert contents("data") == before and read_dataset("copy/recorded")
    if algo is TINY:
        Path("run").rename("moved")
        assert cli("resume", "moved", "--steps=900")[::2] == (0, "")
        assert contents("data").keys() > before.keys()


def test_a_copy_leaves_alone_a_dataset_that_names_no_run(cli):
    assert cli(*POLE, "--steps=700", "--record=data")[0] == 0
    header = json.loads(Path("data/dataset.json").read_text())
    Path("data/dataset.json").write_text(json.dumps(header | {"recorded_by": None}))
    shutil.copytree("run", "copy")
    before = contents("data")
    assert cli("resume", "copy", "--steps=900")[0] == 0 and contents("data") == before
    assert cli("resume", "run", "--steps=900")[0] == 0 and contents("data").keys() > before.keys()


def test_a_copy_of_a_run_with_its_own_dataset_uses_its_own(cli):
    assert cli(*TINY_DT, *QUIET, "--env=CartPole-v1", "--source-steps=900", "--steps=2")[0] == 0
    Path("run").rename("moved")
    assert cli("resume", "moved", "--steps=4")[::2] == (0, "")


@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_a_larger_budget_makes_no_jump_in_the_rate_unless_asked(cli, algo):
    def rates(run):
        return [r["learning_rate"] for r in RunFolder(Path(run)).metrics() if "learning_rate" in r]

    assert (
        cli(*algo, *QUIET, "--steps=2000", "--log-every-seconds=1e-9", "--rate-decay-start=0.5")[0]
        == 0
    )
    before = rates("run")
    shutil.copytree("run", "asked")
    assert "--reschedule" in cli("resume", "run", "--steps=6000")[1]
    assert max(rates("run")[len(before) :]) <= before[-1] < before[0] / 4
    assert cli("resume", "asked", "--steps=6000", "--reschedule")[0] == 0
    assert rates("asked")[len(before)] == pytest.approx(before[0])


def test_a_run_whose_rate_has_fallen_to_zero_needs_a_new_schedule(cli, refuses):
    assert cli(*TINY_A2C, *QUIET, "--steps=100", "--final-rate-fraction=0")[0] == 0
    refuses("resume", "run", "--steps=200", naming="has fallen to 0; add --reschedule")
    assert cli("resume", "run", "--steps=200", "--reschedule")[0] == 0


def test_an_edit_of_the_config_file_is_not_dropped_in_silence(cli, refuses):
    assert cli(*POLE, "--steps=400")[0] == 0
    text = RUN.config_file.read_text()
    RUN.config_file.write_text(text.replace("n_step: 2", "n_step: 5"))
    refuses("resume", "run", "--steps=500", naming="was edited to n_step = 5")
    RUN.config_file.write_text("# a note\n" + text.replace("steps: 400\n", "steps: 500\n"))
    assert cli("resume", "run", "--steps=500")[0] == 0


@pytest.mark.parametrize(("flags", "share"), [((), 1), (("--capacity=1800",), 0.5)])
def test_a_run_from_a_large_machine_resumes_on_a_small_one(cli, monkeypatch, flags, share):
    def on(cpus):
        monkeypatch.setattr(
            "playfield.cluster.backends.inline.this_machine", lambda _: Resources(cpus, 0, 1e10)
        )

    def items():
        saved = RUN.checkpoint()
        pieces = (saved.read(name) for name in saved.manifest.files if name.startswith("replay"))
        return sum(np.count_nonzero(piece["weight"]) for piece in pieces)

    on(cpus=32)
    assert cli(*POLE, "--steps=4500", "--capacity=3600", "--shards=9", "--actors=9")[0] == 0
    before = items()
    assert "--shards 1, 3 or 9" in cli("resume", "run", "--steps=4600", "--shards=2")[2]
    on(cpus=2)
    code, stdout, _ = cli("resume", "run", "--steps=4600", *flags)
    assert code == 0 and "no room for shards = 9" in stdout
    assert items() == pytest.approx(share * before, rel=0.04)


def test_a_stop_while_the_source_plays_resumes(cli, monkeypatch):
    flags = ("--env=fixtures:Tally-v0", "--source-steps=2000")
    monkeypatch.setitem(PRESETS["quick"], "steps", 7)  # no flag names the budget
    with monkeypatch.context() as patch:
        stop_soon(patch)
        code, stdout, _ = cli(*TINY_DT, *QUIET, *flags)
    assert code == 138 and stdout.endswith("resume run\n")
    parts = DatasetFolder(Path("run/dataset")).parts()
    assert cli("resume", "run")[::2] == (0, "")
    assert (RUN.summary()["updates"], RUN.checkpoint().manifest.config["width"]) == (7, 16)
    assert RUN.stage("source").summary()["env_steps"] >= 2000
    assert set(DatasetFolder(Path("run/dataset")).parts()) > set(parts)


def test_a_stop_while_the_scripts_play_resumes(cli, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    briefly = "--max-episode-steps=20", "--eval-episodes=0"
    with monkeypatch.context() as patch:
        patch.setattr("playfield.learners.styles.scripts.play", stop)
        code, stdout, _ = cli(*TINY_STYLES, *QUIET, "--source-steps=50", "--steps=2", *briefly)
    assert code == 130 and stdout.endswith("resume run\n")
    assert cli("resume", "run")[::2] == (0, "") and RUN.summary()["updates"] == 2


def test_a_first_stage_that_cannot_start_leaves_no_folder(refuses):
    refuses(*TINY_STYLES, *QUIET, "--env=CartPole-v1", naming="know only Space Invaders")
    refuses(*TINY_DT, *QUIET, "--env=CartPole-v1", "--actors=4000", naming="more CPUs")

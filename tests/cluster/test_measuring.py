"""Episodes and evaluations are logged by steps, in whole inline runs."""

import io
import itertools
import json
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import playfield
from playfield.actors.envs.info import numbers_in
from playfield.actors.evaluation import Evaluator
from playfield.cluster.metrics.live import LiveView, trend
from playfield.cluster.metrics.names import tag_of
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.terminal import Terminal

from fixtures import Counting, Scripted
from helpers import played_dataset, scalars
from tiny import TINY, TINY_A2C, TINY_DT, keywords


class Reporting(Scripted):
    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"t": self.t, "won": np.True_, "level": "one", "more": {"x": 0.5}}


gym.register("Reporting-v0", Reporting)


@pytest.fixture
def train(cli):
    def run(out="run", flags=TINY, **settings):
        fixed = {"trust": True, "inline": True, "video": False, "steps": 2000, "eval_episodes": 10}
        return playfield.train(out=out, **keywords(flags) | fixed | settings)

    return run


def watch_evaluations(monkeypatch, on_weights):
    original = Evaluator.start

    def start(self, weights, *args):
        on_weights(weights)
        original(self, weights, *args)

    monkeypatch.setattr(Evaluator, "start", start)


def points(run, key="eval_env_steps"):
    return [row[key] for row in run.metrics if key in row]


def weights(run):
    return RunFolder(run.path).checkpoint().read("weights")


@pytest.mark.parametrize("flags", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_every_seed_is_evaluated_at_the_same_steps_from_zero(train, flags):
    for seed in (0, 1):
        run = train(f"run{seed}", flags, seed=seed)
        assert points(run) == [*range(0, 2000, 200), run.summary["env_steps"]]
        assert points(run, "eval_episodes") == [2] * 10 + [10]
        assert points(run, "eval_seconds") == sorted(points(run, "eval_seconds"))
        assert points(run, "eval_score")[-1] == run.summary["score"]
        assert len(run.checkpoints) == 1
        assert len([row for row in run.metrics if "loss" in row]) >= 10


def test_evaluations_change_nothing_that_is_learned(train):
    often = weights(train("often", eval_every_steps=70))
    never = train("never", eval_every_steps=0)
    assert len(points(never)) == 1
    assert all(np.array_equal(often[name], array) for name, array in weights(never).items())


def test_a_point_has_the_weights_of_a_run_that_ends_there(train, monkeypatch):
    scored = []
    watch_evaluations(monkeypatch, scored.append)
    dataset = played_dataset("data", "fixtures:Recall-v0", 40, skill=0.5)
    same = {"flags": TINY_DT, "dataset": dataset, "final_rate_fraction": 1, "eval_episodes": 1}
    run = train("long", steps=30, eval_every_steps=13, **same)
    assert points(run, "eval_updates") == [0, 13, 26, 30]
    short = weights(train("short", steps=13, eval_every_steps=0, **same))
    assert all(np.array_equal(scored[1][name], array) for name, array in short.items())


def test_a_stopped_run_scores_its_waiting_points_when_it_goes_on(train, cli, monkeypatch):
    count = itertools.count(1)
    watch_evaluations(monkeypatch, lambda _: next(count) != 3 or signal.raise_signal(signal.SIGINT))
    assert cli(*TINY, "--inline", "--no-video", "--steps=2000", "--out=run")[0] == 130
    assert len(list(Path("run/unscored").iterdir())) == 1
    run = playfield.resume("run")
    assert points(run) == [*range(0, 2000, 200), run.summary["env_steps"]]
    assert not Path("run/unscored").exists()


def test_every_episode_is_logged_with_its_length_and_its_step(train):
    Counting.LOG.clear()
    run = train(env="fixtures:Counting-v0", eval_episodes=0, envs_per_actor=1, segment_steps=5)
    played = [steps for (seed, _), steps in Counting.LOG.items() if seed != 0]  # 0 is the probe's
    assert len(run.scores) == run.summary["episodes"] >= len(played) - 2
    ends = np.cumsum([len(steps) for steps in played])
    for row, steps, end in zip(run.scores, played, ends, strict=False):
        assert (row["length"], row["env_steps"]) == (len(steps), end)
        assert row["score"] == sum(reward for _, reward, _ in steps)


@pytest.mark.parametrize(("limit", "length"), [(None, 4), (3, 3)])
def test_the_numbers_of_the_last_info_are_logged(train, limit, length):
    run = train(env="Reporting-v0", steps=400, eval_episodes=0, max_episode_steps=limit)
    expected = {"info_t": length, "info_won": 1, "info_more_x": 0.5}
    assert run.scores and all(row.items() > expected.items() for row in run.scores)
    assert all(len(row) == 7 for row in run.scores)
    assert run.metrics[1].items() > (expected | {"episode_length": length}).items()
    assert ("info/t", length) in {(tag, value) for tag, value, _ in scalars("run")}


def test_only_finite_numbers_are_taken_from_an_info():
    info = {"a": np.float32(2), 3: np.array([4]), "nan": np.nan, "huge": 10**400, "b": np.zeros(2)}
    info |= {"inf": np.float32("inf"), "text": np.str_("x"), "list": [1], "none": None}
    assert numbers_in(info) == {"a": 2, "3": 4}
    assert numbers_in(None) == {}
    info = {"x": 1}
    info["self"] = info
    assert len(numbers_in(info)) == 4


def test_going_back_sets_the_later_episodes_aside_and_can_be_undone(train):
    first = train(steps=1000, keep_checkpoints=9, eval_episodes=0).scores
    longer = playfield.resume("run", steps=2000).scores
    with Path("run/scores.jsonl").open("a") as file:
        file.write('{"env_steps": 20')  # as a kill leaves it
    other = playfield.resume("run", checkpoint="000001", steps=1500)
    assert other.scores[: len(first)] == first == longer[: len(first)]
    assert len(other.scores) == other.summary["episodes"] < len(longer)
    (aside,) = Path("run/checkpoints").glob("000002-abandoned-*")
    again = playfield.resume("run", checkpoint=aside.name, steps=2500)
    assert again.scores[: len(longer)] == longer
    steps = [row["env_steps"] for row in again.scores]
    assert steps == sorted(set(steps)) and len(steps) == again.summary["episodes"]


def test_bad_settings_and_broken_files_are_named(train, refuses):
    refuses(*TINY, "--steps=1e6", "--eval-every-steps=9", naming="more than 10,000 evaluations")
    refuses(*TINY, "--eval-every-steps=-1", naming="eval_every_steps")
    train(steps=400, eval_episodes=0)
    for name in ("scores.jsonl", "provenance.json"):
        whole = Path("run", name).read_bytes()
        Path("run", name).write_text('[{"step": "x"}]\n')
        refuses("resume", "run", "--steps=800", naming=f"{name} is broken")
        Path("run", name).write_bytes(whole)


def test_a_run_records_each_command_and_no_secret(train, cli):
    train(steps=400, eval_episodes=0, name="ftp://me:secret@host/x")
    assert cli("resume", "run", "--steps=800", "--name", "two words")[0] == 0
    run = playfield.Run("run")
    first, second = run.provenance
    assert first["command"].startswith("playfield.train(") and "steps=400" in first["command"]
    assert second["command"] == "playfield resume run --steps=800 --name 'two words'"
    assert first["step"] == 0 and second["step"] >= 400
    assert first["version"] == playfield.__version__ and first["source"] == second["source"]
    assert run.config["name"] == "two words"
    assert "secret" not in json.dumps(run.provenance)


def test_a_keyword_that_is_a_secret_stays_out_of_reports_and_an_edited_env_is_noticed(cli):
    source = "import gymnasium, fixtures\n"
    source += "gymnasium.register('Keyed-v0', lambda api_key, size: fixtures.Cue())\n"
    flags = *TINY, "--inline", "--env=keyed:Keyed-v0", "--steps=100", "--eval-episodes=1"
    flags += ("--no-video", "--env-kwargs", json.dumps({"api_key": "it's \"hunter2", "size": 3}))
    for seed in (0, 1):
        Path("keyed.py").write_text(f"{source}# version {seed}\n")
        assert cli(*flags, f"--seed={seed}", f"--out=runs/{seed}")[0] == 0
    notices = " ".join(playfield.report("runs").notices)
    assert "the env's code is" in notices and "ended in their warm-up" in notices
    shared = Path("report.html"), Path("runs/0/provenance.json"), *Path("report-files").iterdir()
    assert not any(b"hunter2" in path.read_bytes() for path in shared)
    assert '"size": 3' in playfield.Run("runs/0").provenance[0]["command"]


def test_every_tag_is_in_a_section():
    names = "score", "eval_score", "loss", "actor_emulator", "replay_fill", "dropped_priorities"
    tags = "episodes/score eval/score learner/loss time/actor_emulator replay/fill"
    assert [*map(tag_of, names)] == [*tags.split(), "replay/dropped_priorities"]
    assert tag_of("mine/gap") == "mine/gap"


def test_the_live_view_shows_the_trend_the_last_evaluation_and_the_loss(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    view = LiveView(Terminal(screen), [{"score": -21}, {"eval_score": 3}, {"score": 0}])
    view.loss = 0.25
    with view.bar:
        view.show(0.5, "1,000 steps", view.results(21, with_trend=True))
    assert "score 21.0 ▁▅█ | eval 3.0 | loss 0.25" in screen.getvalue()
    assert trend([5]) == "▁" and trend(range(1000)) == "▁▁▂▂▃▃▄▄▅▅▆▆▇▇██"

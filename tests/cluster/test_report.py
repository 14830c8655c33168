import base64
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import playfield.actors.envs.make  # noqa: F401
from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.report.humans import SCORES
from playfield.cluster.report.statistics import estimate, interquartile_mean
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.build import build_config

from helpers import ROOT
from tiny import TINY_DT

PONG, BREAKOUT = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.sources, self.words = set(), [], []
        self.feed(Path(path).read_text())
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words += data.split()


def fake_run(name, score, sticky=0, video=None, status="finished", **settings):
    run = RunFolder(Path(name))
    run.path.mkdir(parents=True)
    run.write_config(config := build_config({"algo": "rainbow", "env": PONG} | settings))
    rows = [
        {"seconds": 60 * n, "env_steps": 1000 * n, "updates": n, "score": score * n / 3}
        for n in (1, 2, 3)
    ]
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    protocol = {"env": config.env, "sticky_actions": sticky, "actions": len(config.env)}
    run.write_summary(rows[-1] | {"status": status, "evaluation": {"protocol": protocol}})
    if video:
        (run.path / "video.mp4").write_bytes(video)


@pytest.mark.parametrize(
    ("values", "mean"), [([5], 5), ([1, 2, 9], 4), ([100, 1, 2, -100], 1.5), ([9, 0, 1, 2, 6], 3)]
)
def test_the_interquartile_mean(values, mean):
    assert interquartile_mean(np.array(values)) == mean


def test_intervals_hold_the_true_value_about_as_often_as_they_claim():
    value, (low, high) = estimate([np.random.default_rng(0).normal(size=(400, 20))])
    assert (low <= value).all() and (value <= high).all()
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.98


def test_runs_are_resampled_within_their_game():
    assert estimate([np.zeros(4), np.ones(4)]).interval.tolist() == [0.5, 0.5]
    assert estimate([np.zeros(1), np.ones(1)]) == (0.5, None)


def test_the_human_scores_are_of_the_57_games_as_ale_names_them():
    ids = (f"ALE/{game.title().replace('_', '')}-v5" for game in SCORES)
    assert [game_of(each) for each in ids] == list(SCORES) and len(SCORES) == 57
    assert all(random < human for random, human in SCORES.values())


def test_seeds_are_grouped_and_variants_told_apart(cli):
    for seed, score in enumerate([-21, 14.6, 14.6, 21]):
        fake_run(f"grid/pong{seed}", score, seed=seed, video=b"film %d" % seed)
        fake_run(f"grid/breakout{seed}", 1.7, env=BREAKOUT, seed=seed, log_every_seconds=1 + seed)
    fake_run("grid/stopped", -15, seed=9, status="interrupted")
    fake_run("other", 3, n_step=2)
    assert cli("report", "grid", "other", "grid/pong0")[:2] == (
        0,
        "Wrote report.html, on 10 run(s)\n",
    )
    page = Page()
    assert re.search(r"1: rainbow, n_step 6 0, 1, 2, 3 14.6 \S+ to \S+ 100%", page.text)
    assert "1: rainbow, n_step 6 9 unfinished" in page.text
    assert "2: rainbow, n_step 2 0 3.0 67% 3,000 steps 3.0 min" in page.text
    # Of 0, 0, 0, 0 and -1, 100, 100, 118, the middle four.
    assert re.search(r"Games 1: rainbow, n_step 6 25% \S+ to \S+ 8 ", page.text)
    assert "n_step 6 2 Runs" in page.text and "different protocols" not in page.text
    assert all(source.startswith("data:") for source in page.sources)
    assert [base64.b64decode(s.partition(",")[2]) for s in page.sources if "video" in s[:12]] == [
        b"film 1"
    ]


def test_different_protocols_are_named_and_never_pooled(cli):
    fake_run("runs/a", 20)
    fake_run("runs/b", 10, sticky=0.25, seed=1)
    fake_run("runs/c", 10, sticky=0.25, env="ALE/Alien-v5")
    notice = f"sticky_actions: 0.25 for variant 1 on ALE/Alien-v5, variant 1 on {PONG}; 0 for"
    assert notice in cli("report", "runs")[1] and notice in (text := Page().text)
    assert "rainbow 0 20.0" in text and "rainbow 1 10.0" in text


def test_users_text_stays_text_and_large_videos_are_left_out(cli, monkeypatch):
    monkeypatch.setattr("playfield.cluster.report.MAX_VIDEO_BYTES", 3)
    fake_run("<script>a", 1, env='"><script>$x_{$', video=b"film")
    assert cli("report", "<script>a", "--out=PAGE.HTML")[0] == 0
    page = Page("PAGE.HTML")
    assert not page.tags & {"script", "video"} and '"><script>$x_{$' in page.text
    assert "too large" in page.text


def test_released_runs_and_runs_at_a_uri_are_read(cli):
    fake_run("grid/a", 7, video=b"film")
    released = [path.parent for path in (ROOT / "tests" / "formats").glob("*/config.yaml")]
    code, stdout, _ = cli("report", Path("grid").absolute().as_uri(), *released)
    assert code == 0 and f"on {len(released) + 1} run(s)" in stdout and released
    assert "video" in Page().tags


def test_seeds_that_recorded_their_own_games_are_one_variant(cli):
    for seed in (0, 1):
        flags = ("--env=CartPole-v1", "--source-steps=1500", "--steps=2", "--eval-episodes=1")
        assert cli(*TINY_DT, *flags, "--inline", "--no-video", f"--seed={seed}")[0] == 0
    assert cli("report", "runs")[0] == 0 and "1: dt-rwkv 0, 1 " in Page().text


def test_a_folder_of_runs_may_hold_grids_and_a_config_file(cli):
    for name in ("runs/one", "runs/one/source", "runs/grid/a", "runs/grid/b"):
        fake_run(name, 1)
    for file in ("runs/config.yaml", "runs/grid/grid.json"):
        Path(file).write_text("{}")
    assert "on 3 run(s)" in cli("report", "runs")[1] and "source" not in Page().text


def test_a_broken_run_is_named(refuses):
    fake_run("runs/a", 1)
    Path("runs/a/metrics.jsonl").write_text('{"score": 1}\n')
    refuses("report", "runs", naming="cannot read the run runs/a")

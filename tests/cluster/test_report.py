import base64
import re
from pathlib import Path
from urllib.parse import unquote

import matplotlib
import pytest

import playfield

from fake_runs import BREAKOUT, CARTPOLE, STEPS, Page, fake_run, points, read_csv, without_drawing
from helpers import ROOT
from tiny import TINY_DT


def test_an_ablation_gets_curves_scores_and_comparisons(cli):
    for n_step, scores in {1: (10, 20, 30), 3: (30, 40, 80)}.items():
        for seed, score in enumerate(scores):
            fake_run(f"grid/{n_step}-{seed}", score, env=CARTPOLE, n_step=n_step, seed=seed)
    code, stdout, _ = cli("report", "grid")
    assert code == 0 and stdout.startswith("Wrote report.html, on 6 run(s)\n")

    curve = [row for row in read_csv("evaluation") if row["Line"] == "rainbow, n_step 3"]
    assert [float(row["x"]) for row in curve] == list(range(0, STEPS + 1, STEPS // 10))
    assert [float(row["y"]) for row in curve] == pytest.approx(range(0, 51, 5))
    assert curve[0]["Axis"] == "Environment steps"
    final = read_csv("scores")[1]
    assert (final["Score"], final["Score low"]) == (curve[-1]["y"], curve[-1]["y low"])
    assert sum(row["Line"] == "rainbow, n_step 3" for row in read_csv("training")) == 50
    [better] = read_csv("improvement")  # of nine pairs, eight are wins and one is a tie
    assert (better["X"], float(better["P(X > Y)"])) == ("rainbow, n_step 3", pytest.approx(8.5 / 9))

    page = Page()
    assert "rainbow, n_step 3 3 50.0 [30.0, 80.0]" in page.text
    assert "0.4.0 c0ffeec0ff playfield --algo rainbow" in page.text
    assert len(page.sources) == 6 and all(source.startswith("data:") for source in page.sources)
    linked = {Path(link) for link in page.links if not link.startswith("#")}
    assert linked == set(Path("report-files").glob("[!.]*"))
    for pdf in map(Path.read_bytes, Path("report-files").glob("*.pdf")):
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf


def test_atari_is_shown_in_frames_and_aggregated_over_games(cli, capsys):
    for seed, score in enumerate([-21, 14.6, 14.6, 21]):
        fake_run(f"grid/pong{seed}", score, seed=seed, video=b"film %d" % seed)
        fake_run(f"grid/breakout{seed}", 1.7, env=BREAKOUT, seed=seed)
    fake_run("stopped", -15, seed=9, status="interrupted")
    settings = dict(matplotlib.rcParams)
    report = playfield.report([Path("grid"), playfield.Run("stopped")])
    assert capsys.readouterr() == ("", "") and dict(matplotlib.rcParams) == settings
    assert report.page.exists() and all(file.exists() for file in report.files)
    # Of 0, 0, 0, 0 and -1, 100, 100, 118, the middle four.
    [overall] = report.tables["aggregates"]
    assert (overall["IQM (%)"], overall["Runs"]) == (pytest.approx(25), 8)
    assert points(report, "aggregate-curve", "rainbow")[-1] == pytest.approx((4 * STEPS, 25))
    assert {row["Axis"] for row in report.tables["evaluation"]} == {"Frames"}
    scores = [(row["Agent"], row["Score"]) for row in report.tables["scores"]]
    assert scores == [("rainbow", 1.7), ("rainbow", 14.6), ("rainbow (unfinished)", None)]
    videos = [source.partition(",")[2] for source in Page().sources if "video" in source[:12]]
    assert list(map(base64.b64decode, videos)) == [b"film 1"]


def test_users_text_stays_text_and_large_videos_are_left_out(cli, monkeypatch):
    monkeypatch.setattr("playfield.cluster.report.page.MAX_VIDEO_BYTES", 3)
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    name = "=<script>$\\x_{$ ../中\x1b"
    fake_run("<script>a", 1, env='"><script>$x_{$', name=name, video=b"film")
    code, stdout, stderr = cli("report", "<script>a", "--out=A #1.HTML")
    assert (code, stderr) == (0, "") and "font lacks" in stdout
    page = Page("A #1.HTML")
    assert not page.tags & {"script", "video"} and "too large" in page.text
    assert '"><script>$x_{$' in page.text and name[:-1] + "\\x1b" in page.text
    assert all(Path(unquote(link)).exists() for link in page.links if not link.startswith("#"))
    assert all(re.fullmatch(r"[a-z.-]+", file.name) for file in Path("A #1-files").iterdir())
    assert ",'=<script>" in Path("A #1-files/scores.csv").read_text()


def test_released_runs_and_runs_at_a_uri_are_read(cli):
    fake_run("grid/a", 7, video=b"film")
    released = [path.parent for path in (ROOT / "tests" / "formats").glob("*/config.yaml")]
    code, stdout, _ = cli("report", Path("grid").absolute().as_uri(), *released)
    assert code == 0 and f"on {len(released) + 1} run(s)" in stdout and released
    assert "video" in Page().tags and "c0ffee" in Page().text
    assert sum(row["Panel"].startswith("Pong") for row in read_csv("training")) == 50


@without_drawing
def test_runs_that_were_logged_by_the_clock_lead_with_their_training_curves(cli):
    for seed in (0, 1):
        fake_run(f"runs/{seed}", 9, seed=seed, sources=())
    report = playfield.report("runs")
    assert [y for _, y in points(report, "training", "rainbow")] == [3, 6, 9]
    assert Page().text.index("training.pdf") < Page().text.index("evaluation.pdf")


def test_a_run_that_has_only_begun_is_listed(cli):
    fake_run("run", 1, sources=())
    Path("run/summary.json").unlink()
    Path("run/metrics.jsonl").write_text("")
    assert playfield.report("run").tables["scores"][0]["Agent"] == "rainbow (unfinished)"


@without_drawing
def test_seeds_that_recorded_their_own_episodes_are_one_variant(cli):
    for seed in (0, 1):
        flags = ("--env=CartPole-v1", "--source-steps=1500", "--steps=2", "--eval-episodes=1")
        assert cli(*TINY_DT, *flags, "--inline", "--no-video", f"--seed={seed}")[0] == 0
    [row] = playfield.report("runs").tables["scores"]
    assert (row["Agent"], row["Seeds"], row["Updates"]) == ("dt-rwkv", 2, 2)


@without_drawing
def test_a_folder_of_runs_may_hold_grids_and_a_config_file(cli):
    for seed, name in enumerate(("runs/one", "runs/one/source", "runs/grid/a", "runs/grid/b")):
        fake_run(name, 1, seed=seed)
    for file in ("runs/config.yaml", "runs/grid/grid.json"):
        Path(file).write_text("{}")
    assert "on 3 run(s)" in cli("report", "runs")[1] and "one/source" not in Page().text


@pytest.mark.parametrize("file", ["metrics.jsonl", "scores.jsonl", "provenance.json"])
def test_a_broken_run_is_named(file, refuses):
    fake_run("runs/a", 1)
    Path("runs/a", file).write_text('{"score": 1}\n')
    refuses("report", "runs", naming=f"cannot read the run runs/a: runs/a/{file} is broken")


@pytest.mark.parametrize("runs", [[], 3, [None]])
def test_the_function_refuses_what_is_no_run(runs, cli):
    with pytest.raises(playfield.InputError):
        playfield.report(runs)

"""Run folders with known scores are written here, for the tests of reports."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import patch

from playfield.cluster.report.drawing import Drawing
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.run.provenance import PROVENANCE_FILE
from playfield.learners.core.config.build import build_config

PONG, BREAKOUT, CARTPOLE = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4", "CartPole-v1"
STEPS = 10_000


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fake_run(folder, score, sticky=0, video=None, status="finished", sources=("aaaa",), **settings):
    """The scores rise in a line from 0 to `score`. With no `sources`, an earlier release ran it."""
    run = RunFolder(Path(folder))
    run.path.mkdir(parents=True)
    config = build_config({"algo": "rainbow", "env": PONG, "steps": STEPS} | settings)
    run.write_config(config)
    end = config.steps + 1 + config.seed  # each seed passes the budget by its own amount

    def row(steps, **values):
        return {"seconds": steps / 100, "env_steps": steps, "updates": steps // 4, **values}

    def evaluation(steps):
        reached = score * min(steps / config.steps, 1)
        return row(end, eval_score=reached, eval_env_steps=steps, eval_updates=steps // 4)

    rows = [row(end * n // 3, score=score * n / 3) for n in (1, 2, 3)]
    if sources:
        marks = [*range(0, config.steps, config.steps // 10), 1234 + config.seed, end]
        rows += [evaluation(steps) | {"eval_seconds": steps / 100} for steps in marks]
        ends = range(50 + config.seed, end, config.steps // 100)
        write_lines(run.scores_file, [row(n, score=score * n / end, length=9) for n in ends])
        stretch = {"started": "2027-01-01T00:00:00+00:00", "command": "playfield --algo rainbow"}
        stretch |= {"version": "0.4.0", "commit": "c0ffee" * 6, "modified": False}
        stretch |= {"plugins": {}, "code": None}
        stretches = [stretch | {"step": n, "source": each} for n, each in enumerate(sources)]
        (run.path / PROVENANCE_FILE).write_text(json.dumps(stretches))
    else:
        rows.append(evaluation(end))
    write_lines(run.metrics_file, rows)
    protocol = {"env": config.env, "actions": 6}
    if "ALE/" in config.env or "NoFrameskip" in config.env:
        protocol |= {"sticky_actions": sticky, "frame_skip": config.frame_skip or 4}
    run.write_summary(row(end, score=score, status=status, evaluation={"protocol": protocol}))
    if video:
        run.video_file.write_bytes(video)


def without_drawing(test):
    """Most of a report's time goes into its figures, which a test of its numbers can skip."""
    return patch("playfield.cluster.report.draw", lambda _: Drawing(b"", b"", 1, False))(test)


def read_csv(name):
    with open(f"report-files/{name}.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def points(report, figure, line):
    """Return the (x, y) of one line of a figure."""
    return [(row["x"], row["y"]) for row in report.tables[figure] if row["Line"] == line]


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.sources, self.links, self.words = set(), [], [], []
        self.feed(Path(path).read_text())
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.words += data.split()

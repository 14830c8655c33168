import io
import random

import pytest
from rich.cells import cell_len

from playfield.cluster.grid import table
from playfield.cluster.grid.table import Row, State, Table
from playfield.cluster.grid.trial import TrialStatus
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import build_config

CONFIG = build_config({"algo": "a2c", "steps": 10_000})
METRICS = {"env_steps": 2500, "updates": 9, "seconds": 2, "steps_per_second": 1250.4}
METRICS |= {"score": 21.26, "eval_score": -3}


class Screen(io.StringIO):
    def isatty(self):
        return True


def going(name):
    row = Row(name, CONFIG)
    row.take_status(TrialStatus(has_workers=True, metrics=METRICS))
    return row


@pytest.mark.parametrize("seed", range(30))
def test_the_live_table_fits_any_screen_and_keeps_the_runs_that_are_going(seed):
    rng = random.Random(seed)
    count, width, height = rng.randint(1, 1000), rng.randint(20, 200), rng.randint(6, 60)
    names = [f"{'游戏' * rng.randint(1, 20)}-n_step=3-seed{n}" for n in range(count)]
    rows = [Row(name, CONFIG, rng.choice(list(State)[2:])) for name in names]
    running = rng.sample(range(count), min(count, 3))
    for index in running:
        rows[index] = going(names[index])
    lines = Table(rows, Terminal(quiet=True)).screen(width, height)
    assert len(lines) == min(count + 2, height - 1) and max(map(cell_len, lines)) <= width
    if width >= 80:
        shown = [line.split() for line in lines if "running  " in line]
        assert [cells[0].rpartition("seed")[2] for cells in shown] == [*map(str, sorted(running))]
        assert shown[0][1:] == ["running", "25%", "2,500", "1,250", "21.3", "-3.0"]


@pytest.mark.parametrize("stream", [io.StringIO, Screen])
def test_a_terminal_gets_the_live_table_and_a_log_plain_lines(monkeypatch, stream):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(table, "_LIVE_SECONDS", 0)
    monkeypatch.setattr(table, "_LOG_SECONDS", 0)
    output, rows = stream(), [going("[red]a"), Row("b", CONFIG)]
    shown = Table(rows, Terminal(output))
    with shown.shown():
        shown.refresh()
        during = output.getvalue()
        summary = {"status": "finished", "env_steps": 10_240, "updates": 9, "seconds": 4}
        rows[0].take_summary(summary | {"score": 500, "evaluation": {"mean": 500}}, State.FAILED)
    if stream is Screen:
        assert "[red]a  running   25%" in during and "1 running, 1 waiting" in during
    else:
        assert during == "[red]a: 25% | steps 2,500 | steps/s 1,250 | score 21.3 | eval -3.0\n"
    assert output.getvalue().endswith(
        "run     state     done   steps  steps/s  score   eval\n"
        "[red]a  finished  100%  10,240    2,560   21.3  500.0\n"
        "b       waiting      -       -        -      -      -\n"
        "2 run(s): 1 waiting, 1 finished\n"
    )

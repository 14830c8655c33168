import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from playfield import Cost, Phase, PrioritizedTable, ReplayRatioLimiter
from playfield.cluster.backends.backend import Resources
from playfield.cluster.driver.placement import Workload, make_plan
from playfield.cluster.grid.scheduler import Allocation, ClusterScheduler, MachineScheduler
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.config.build import build_config

from helpers import ROOT
from tiny import TINY


def planner(**settings):
    replay = PrioritizedTable(100_000, batch_size=64, stack=4, gamma=1, n_step=6)
    phase = Phase("train", replay, ReplayRatioLimiter(replay, 4, 1000), Cost(4, 64, 3_000))
    config = build_config({"algo": "rainbow", **settings})
    return partial(make_plan, config, Workload([phase], weights=0, frame_bytes=1000))


@pytest.mark.parametrize(
    ("machine", "settings", "at_once"),
    [
        (Resources(2, 0, 1e11), {}, 1),
        (Resources(2, 0, 1e11), {"inline": True, "learner_threads": 1}, 2),
        (Resources(64, 0, 1e11), {}, 4),  # eight threads and five actors each
        (Resources(64, 0, 7e9), {}, 2),
        (Resources(64, 0, 1e9), {}, 1),
        (Resources(64, 3, 1e11), {"actors": 8}, 3),
        (Resources(64, 3, 1e11), {"learners": 2, "actors": 8}, 1),
        (Resources(64, 3, 1e11), {"device": "cpu"}, 4),
    ],
)
def test_a_machine_is_shared_out_so_that_each_run_plans_as_it_would_alone(
    monkeypatch, machine, settings, at_once
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(100, 200)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,6")
    scheduler, plan, taken = (
        MachineScheduler(machine, "inline" in settings),
        planner(**settings),
        [],
    )
    sizes = attrgetter("device", "learner_threads", "actors", "shards")
    while allocation := scheduler.offer(plan, taken, starting=True):
        own = replace(machine, cpus=len(allocation.cores), gpus=len(allocation.gpus))
        assert sizes(plan([own])) == sizes(plan([machine]))
        taken.append(allocation)
    held = [each for allocation in taken for each in (*allocation.cores, *allocation.gpus)]
    assert len(taken) == at_once and len(set(held)) == len(held)
    assert set(held) <= {*range(100, 100 + machine.cpus), "7", "5", "6"}


def test_each_gpu_of_a_machine_comes_with_an_equal_share_of_its_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(24)))
    scheduler, taken = MachineScheduler(Resources(24, 3, 1e11), inline=False), []
    while allocation := scheduler.offer(planner(), taken, starting=True):
        taken.append(allocation)
    assert [(len(each.cores), len(each.gpus)) for each in taken] == [(8, 1)] * 3


def test_a_cluster_takes_another_run_only_when_all_that_it_wants_is_free():
    free = [Resources(64, 2, 1e11)]
    scheduler, plan = ClusterScheduler(SimpleNamespace(nodes=lambda: list(free))), planner()

    def fits(cpus, gpus, going=1, starting=False):
        free[0] = Resources(cpus, gpus, 1e11)
        return scheduler.offer(plan, [Allocation()] * going, starting) is not None

    assert fits(50, 1) and fits(3, 1, going=0)
    assert not any([fits(50, 1, starting=True), fits(3, 1), fits(0, 1), fits(50, 0, going=0)])
    plan = planner(actors=16)
    assert fits(20, 1) and not fits(10, 1)


def test_a_grid_runs_all_goes_on_past_a_failure_and_then_does_only_what_is_left(
    cli, refuses, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    grid = (*TINY, "--inline", "--steps=400", "--eval-episodes=1", "--no-video", "--record=games")
    Path("saved.yaml").write_text(yaml.safe_dump(build_config({"algo": "rainbow"}).model_dump()))
    grid += (
        "--config=saved.yaml",
        "--env",
        "fixtures:Cue-v0",
        "fixtures:Tally-v0",
        "fixtures:Cue-v0",
        "--seed",
        "3",
    )
    code, stdout, _ = cli(*grid)
    (folder,) = Path("runs").iterdir()
    cue, tally = (RunFolder(folder / f"fixtures-{name}-v0-seed3") for name in ("Cue", "Tally"))
    assert code == 0 and cue.finished() and tally.finished() and f"report {folder}" in stdout
    assert [each.checkpoint().manifest.config["seed"] for each in (cue, tally)] == [3, 3]
    assert {path.name for path in Path("games").iterdir()} == {cue.path.name, tally.path.name}
    assert "2 of them finished" in cli(*grid)[1]
    refuses(*grid, "--gamma=0.5", "--out", folder, naming="gamma = 0.5, but the grid")

    (cue.path / "summary.json").write_text(json.dumps({"status": "interrupted"}))
    shutil.rmtree(tally.path)  # but not its games, so that it cannot start again
    code, stdout, _ = cli(*grid)
    assert code == 1 and cue.finished() and f"{cue.path.name}: resumed" in stdout
    assert f"{tally.path.name}: failed: " in stdout and "choose another --record" in stdout


def test_a_script_trains_a_grid_of_its_own_classes_quietly_and_gets_the_runs(tmp_path):
    (tmp_path / "script.py").write_text("""
import playfield

class Mine(playfield.A2C):
    class Config(playfield.A2C.Config):
        weight: float = 1

runs = playfield.grid(
    Mine, env="CartPole-v1", weight=[0.5, 2], steps=300, eval_episodes=1, video=False, inline=True,
    learner_threads=1, out="grid",
)
print([(run.path.name, run.config["weight"], run.summary["status"]) for run in runs])
""")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    runs = [(f"CartPole-v1-weight={each:g}-seed0", each, "finished") for each in (0.5, 2.0)]
    assert (done.stdout, done.stderr) == (f"{runs}\n", "")
    status = json.loads((tmp_path / "grid" / "logs" / f"{runs[0][0]}.json").read_text())
    assert status["metrics"].keys() >= {"env_steps", "steps_per_second", "eval_score"}
    assert "playfield.grid(" in (tmp_path / "grid" / runs[0][0] / "provenance.json").read_text()

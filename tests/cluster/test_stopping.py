"""Whatever ends a run, it saves first. These runs are inline; test_ray.py has Ray's."""

import asyncio
import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from playfield.cluster.backends.signals import SIGNALS
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core import checkpoint
from playfield.replay.datasets.dataset import DatasetFolder

from awkward import Event
from helpers import ROOT, scalars
from tiny import TINY, TINY_A2C

RUN = RunFolder(Path("run"))
FLAGS = ("--inline", "--no-video", "--out=run", "--eval-episodes=2", "--env=awkward:Event-v0")
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("playfield.cluster.driver.rescue.DISK_PATIENCE_SECONDS", 0)
    monkeypatch.setattr("playfield.actors.envs.gym_envs.RETRY_SECONDS", 0)


@pytest.fixture
def at_step(monkeypatch):
    """`at_step(n, f)` calls f at the run's n-th step, and with `always` at each later one too."""

    def arrange(number, happen, always=False):
        steps = count(1)

        def check(_):
            if (step := next(steps)) == number or (always and step > number):
                happen()

        monkeypatch.setattr(Event, "happen", check)

    return arrange


def start(tmp_path, *flags, **options):
    command = [sys.executable, ROOT / "launch.py", *TINY, *FLAGS, *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen(command, cwd=tmp_path, env=environment, **options)


def wait_for_updates(process, run):
    while not any(row["updates"] for row in run.metrics()):
        assert process.poll() is None
        time.sleep(0.05)


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_each_signal_saves_and_exits(cli, at_step, number):
    at_step(900, lambda: [signal.raise_signal(number) for _ in range(2)])
    code, stdout, _ = cli(*TINY, *FLAGS, "--steps=1e6")
    assert (code, RUN.summary()["status"]) == (128 + number, "interrupted")
    assert RUN.checkpoint().manifest.counters.updates > 0 and "resume run" in stdout


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_that_was_ignored_stays_ignored(cli, at_step, number):
    at_step(100, lambda: signal.raise_signal(number))
    handler = signal.signal(number, signal.SIG_IGN)
    try:
        assert cli(*TINY, *FLAGS, "--steps=400")[0] == 0
    finally:
        signal.signal(number, handler)


def test_a_recording_that_is_stopped_keeps_the_games_in_play(cli, at_step, monkeypatch):
    assert cli(*TINY, *FLAGS, "--steps=20")[0] == 0
    monkeypatch.setattr("playfield.actors.evaluation.Evaluator.advance.__defaults__", (0,))
    at_step(140, lambda: signal.raise_signal(signal.SIGHUP))
    assert cli("record", "run", "--inline", "--out=data")[::2] == (129, "Stopped.\n")
    facts = json.loads(cli("inspect", "data", "--json")[1])
    assert facts["episodes"] == 0 < facts["unfinished"] < facts["unfinished_steps"]


def test_a_closed_terminal_saves_although_nothing_can_be_printed(tmp_path):
    window, terminal = pty.openpty()
    process = start(
        tmp_path, "--steps=1e9", "--log-every-seconds=0.1", stdout=terminal, stderr=terminal
    )
    wait_for_updates(process, run := RunFolder(tmp_path / "run"))
    os.close(terminal)
    os.close(window)
    for _ in range(3):  # from the kernel, the shell and `make`
        process.send_signal(signal.SIGHUP)
    assert (process.wait(), run.summary()["status"]) == (129, "interrupted")


def test_a_pause_is_no_stall_and_spends_no_budget(tmp_path):
    process = start(tmp_path, "--steps=1e9", "--stall-seconds=2", "--log-every-seconds=0.1")
    wait_for_updates(process, run := RunFolder(tmp_path / "run"))
    process.send_signal(signal.SIGSTOP)
    time.sleep(3)
    rows = len(list(run.metrics()))
    process.send_signal(signal.SIGCONT)
    while len(seconds := [row["seconds"] for row in run.metrics()]) < rows + 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.terminate()
    assert process.wait() == 143 and seconds[rows + 1] - seconds[rows - 1] < 3


@pytest.mark.parametrize("env", ["Forks", "Lingers"])
def test_an_env_with_a_process_or_a_thread_lets_the_run_end(tmp_path, env):
    process = start(tmp_path, f"--env=awkward:{env}-v0", "--steps=400", start_new_session=True)
    try:
        assert process.wait(100) == 0
    finally:
        process.kill()


def test_a_stuck_env_cannot_keep_a_signal_from_saving(cli, monkeypatch):
    monkeypatch.setattr("playfield.cluster.driver.shutdown.EXIT_PATIENCE_SECONDS", 1)
    assert cli(*TINY, *FLAGS, "--env=awkward:Sticks-v0", "--steps=1e6", "--record=data")[0] == 143
    steps = json.loads(cli("inspect", "data", "--json")[1])["steps"]
    assert 500 < RUN.checkpoint().manifest.counters.env_steps < steps == 4 * 150


def test_an_actor_whose_env_hangs_is_replaced(cli, at_step):
    at_step(700, lambda: time.sleep(200))
    assert cli(*TINY, *FLAGS, "--steps=1000", "--stall-seconds=2")[0] == 0
    assert RUN.summary()["actor_restarts"] == 1


@pytest.mark.parametrize(("error", "code"), [(asyncio.CancelledError, 0), (KeyboardInterrupt, 130)])
def test_an_error_that_is_no_exception_loses_nothing(cli, at_step, error, code):
    def fail():
        raise error

    at_step(900, fail)
    assert cli(*TINY, *FLAGS, "--steps=1000")[0] == code
    assert RUN.checkpoint().manifest.counters.updates > 20


def test_a_start_on_a_full_disk_names_the_file_and_can_be_tried_again(cli, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        code, _, stderr = cli(*TINY, *FLAGS, "--steps=20")
    assert (code, stderr) == (1, "error: run/config.yaml: No space left on device\n")
    assert cli(*TINY, *FLAGS, "--steps=20")[0] == 0


def test_an_env_that_fails_now_and_then_is_rebuilt_and_counted(cli):
    code, stdout, _ = cli(*TINY, *FLAGS, "--env=awkward:Drops-v0", "--steps=3000", "--record=data")
    assert code == 0 and RUN.summary()["lost_episodes"] > 40 and stdout.count("hung up") == 1
    entries = [entry for part in DatasetFolder(Path("data")).index().values() for entry in part]
    assert {entry.steps for entry in entries} == {10}


@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_an_env_that_keeps_failing_ends_the_run_saved(cli, at_step, algo):
    at_step(1500, lambda: 1 / 0, always=True)
    code, _, stderr = cli(*algo, *FLAGS, "--steps=2000")
    assert (code, stderr.count("\n")) == (1, 1) and "ZeroDivisionError" in stderr
    assert "saved run/checkpoints/000001" in stderr and RUN.summary()["status"] == "failed"
    saved = RUN.checkpoint()
    assert saved.read("learner")["updates"] == saved.manifest.counters.updates > 20
    at_step(0, None)
    assert cli("resume", "run")[::2] == (0, "")


def test_an_env_that_exits_is_an_error(cli):
    code, _, stderr = cli(*TINY, *FLAGS, "--env=awkward:Exits-v0", "--steps=2000")
    assert code == 1 and "the env tried to exit" in stderr and RUN.checkpoint_names()


def test_a_grid_counts_a_run_that_left_no_result_as_failed(cli, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("true"))
    code, stdout, _ = cli(*TINY, "--env=CartPole-v1", "--inline", "--seed", 0, 1)
    assert code == 1 and stdout.count("failed: it ended early") == 2


@pytest.mark.parametrize(
    "target",
    [
        "playfield.replay.common.stores.LocalStore.write",
        "playfield.replay.prioritized.shard.PrioritizedShard.add",
        "playfield.replay.prioritized.shard.PrioritizedShard.sample",
        "playfield.cluster.metrics.monitor.Monitor.tick",
    ],
)
def test_an_error_outside_the_learner_saves_first(cli, at_step, monkeypatch, target):
    def fail(*_):
        raise FULL

    fail.__name__ = target.rpartition(".")[2]  # a worker's method is called by its name
    with monkeypatch.context() as patch:
        at_step(1000, lambda: patch.setattr(target, fail))
        code, _, stderr = cli(*TINY, *FLAGS, "--steps=2000", "--record=data")
    assert (code, stderr.count("\n")) == (1, 1) and "No space left" in stderr
    assert RUN.checkpoint().manifest.counters.updates > 50
    assert cli("resume", "run")[::2] == (0, "")


def refuse_files(patch, refused):
    write = checkpoint.write_atomically

    def unless_refused(path, data):
        if refused(path):
            raise FULL
        write(path, data)

    patch.setattr(checkpoint, "write_atomically", unless_refused)


def test_a_replay_that_does_not_fit_the_disk_is_left_out_and_filled_again(cli, monkeypatch):
    assert cli(*TINY, *FLAGS, "--steps=400")[0] == 0
    with monkeypatch.context() as patch:
        refuse_files(patch, lambda path: path.name.startswith("replay"))
        code, _, stderr = cli("resume", "run", "--steps=900")
    assert (code, stderr.count("\n")) == (1, 1) and "000002, without the replay" in stderr
    RUN.checkpoint("000001").verify()
    assert cli("resume", "run", "--steps=2000")[::2] == (0, "")
    assert RUN.checkpoint().manifest.counters.refill_steps >= 300


def test_a_run_whose_disk_stays_full_is_saved_elsewhere(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        refuse_files(patch, lambda path: "run" in path.parts)
        code, stdout, stderr = cli(*TINY, *FLAGS, "--steps=900", "--save-every-minutes=1e-4")
    (spare,) = tmp_path.glob("playfield-rescued-*")
    assert code == 1 and "will try again" in stdout and str(spare) in stderr
    assert RunFolder(spare).checkpoint().manifest.counters.env_steps >= 900
    assert cli("resume", spare, "--steps=1500")[::2] == (0, "")


def test_a_disk_that_is_full_for_a_while_costs_nothing(cli, at_step, monkeypatch):
    Path("disk").mkdir()
    mount = "mount -t tmpfs -o size=8m none disk"
    if subprocess.run(["unshare", "--mount", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    script = f"""{mount} && (
        "$@" & run=$!
        until [ -s disk/run/metrics.jsonl ]; do sleep 0.1; done
        cat /dev/zero > disk/filler
        until grep -q "will try again" log && grep -q "these lines later" log; do sleep 0.1; done
        rm disk/filler; kill $run; wait $run; echo $? > code; cp -r disk/run run
    ) > log 2>&1"""
    flags = "--out=disk/run", "--steps=1e9", "--log-every-seconds=0.01", "--save-every-minutes=0.01"
    command = [sys.executable, ROOT / "launch.py", *TINY, *FLAGS, "--env=CartPole-v1", *flags]
    subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", *command], check=True)
    assert Path("code").read_text() == "143\n", Path("log").read_text()
    logged = [row["env_steps"] for row in RUN.metrics() if "episodes" in row]
    assert logged == [step for name, _, step in scalars("run") if name == "episodes/episodes"]
    assert logged[-1] == RUN.checkpoint().manifest.counters.env_steps

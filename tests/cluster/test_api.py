"""`import playfield`: values and errors, and a host process that is left as it was."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import playfield
from playfield.cluster.backends.signals import SIGNALS

from tiny import TINY, keywords

QUICK = keywords(TINY) | {"inline": True, "video": False, "eval_episodes": 2}
QUICK |= {"log_every_seconds": 0.02}


@pytest.fixture(autouse=True)
def elsewhere(cli):
    """Each test has an empty working folder."""


def host_state():
    handlers = [signal.getsignal(number) for number in (*SIGNALS, signal.SIGUSR2)]
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    return handlers, dict(os.environ), os.getcwd(), torch.get_num_threads(), generators


def test_every_public_name_exists_and_importing_them_loads_nothing_slow():
    assert all(getattr(playfield, name) for name in playfield.__all__)
    program = "import sys, playfield; print({'torch', 'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_train_resume_evaluate_and_record_return_values_and_print_nothing(capsys):
    run = playfield.train(**QUICK, steps=2000, out=Path("run"))
    assert run.path == Path("run").absolute() and run.config["hidden_units"] == 32
    assert (run.summary["status"], run.checkpoints) == ("finished", ["000001"])
    assert run.metrics[-1]["eval_score"] == run.summary["score"]
    assert playfield.resume(run, steps=3000).summary["env_steps"] >= 3000
    result = playfield.evaluate("run", episodes=7)
    assert (result.mean, len(result.scores)) == (1, 7)
    data = playfield.record(run, "data", episodes=3, inline=True)
    assert len(data) == 3 and data[0].rewards.sum() == 1
    assert capsys.readouterr() == ("", "")


def test_the_api_and_the_command_line_train_the_same_weights(cli):
    Path("settings.yaml").write_text("steps: 50\nn_step: 5\n")
    playfield.train(**QUICK, config="settings.yaml", steps=700, out="a")
    assert cli(*TINY, "--inline", "--no-video", "--steps=700", "--out=b")[0] == 0
    a, b = (Path(each, "checkpoints/000001/weights.safetensors").read_bytes() for each in "ab")
    assert a == b


def test_the_host_is_left_as_it_was():
    playfield.train(**QUICK, steps=400, out="first")  # libraries set variables as they are imported
    threads = torch.get_num_threads()
    own = signal.signal(signal.SIGTERM, print)
    seen = []
    try:
        torch.set_num_threads(3)
        before = host_state()
        note = lambda _: seen.append(signal.getsignal(signal.SIGTERM))  # noqa: E731
        run = playfield.train(**QUICK, steps=400, callback=note)
        playfield.evaluate(run, episodes=1)
        playfield.load(run)
        assert host_state() == before and set(seen) == {print}
    finally:
        signal.signal(signal.SIGTERM, own)
        torch.set_num_threads(threads)


def test_it_works_from_other_threads_at_once():
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda seed: playfield.train(**QUICK, steps=600, seed=seed), [0, 1])
        assert [run.summary["status"] for run in runs] == ["finished"] * 2


def test_a_callback_gets_every_line_and_may_end_the_run():
    rows = []
    run = playfield.train(
        **QUICK, steps=10**9, callback=lambda row: rows.append(row) or row["updates"] < 20
    )
    assert rows == run.metrics[: len(rows)] and rows[-1]["updates"] >= 20
    assert run.summary["status"] == "stopped" and run.summary["score"] is not None
    more = run.summary["env_steps"] + 500
    assert playfield.resume(run, steps=more).summary["status"] == "finished"


def test_a_callbacks_own_error_comes_back_once_the_run_is_saved():
    class Pruned(Exception):
        pass

    def prune(row):
        if row["updates"]:
            raise Pruned

    with pytest.raises(Pruned):
        playfield.train(**QUICK, steps=10**9, callback=prune, out="run")
    run = playfield.Run("run")
    assert run.summary["status"] == "interrupted" and run.summary["updates"] and run.checkpoints


def test_ctrl_c_saves_and_then_interrupts():
    with pytest.raises(KeyboardInterrupt):
        interrupt = lambda row: signal.raise_signal(signal.SIGINT) if row["updates"] else None  # noqa: E731
        playfield.train(
            **QUICK | {"log_every_seconds": 0.5}, steps=10**9, callback=interrupt, out="run"
        )
    assert playfield.Run("run").summary["status"] == "interrupted"


def test_sigterm_saves_and_then_ends_the_program():
    settings = QUICK | {"env": "CartPole-v1", "log_every_seconds": 0.5, "steps": 10**9}
    program = f"""
import os, playfield
playfield.train(**{settings!r}, out="run", callback=lambda row: os.kill(os.getpid(), 15) or False)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM
    assert playfield.Run("run").summary["status"] == "interrupted"


def test_a_logger_gets_the_lines_the_video_and_the_end():
    class Keeper(playfield.Logger):
        events = []  # noqa: RUF012

        def write(self, step, scalars):
            self.events.append((step, scalars))

        def video(self, path):
            self.events.append(path.read_bytes()[4:8])

        def close(self):
            self.events.append("closed")

    run = playfield.train(
        **QUICK | {"env": "hexagon", "video": True}, steps=500, loggers=[Keeper()]
    )
    *lines, video, end = Keeper.events
    assert lines == [(row.get("eval_env_steps", row["env_steps"]), row) for row in run.metrics]
    assert (video, end) == (b"ftyp", "closed")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: playfield.train(), "choose an algorithm"),
        (lambda: playfield.train("rainbow", lerning_rate=1), "the nearest is 'learning_rate'"),
        (lambda: playfield.train("rainbow", zzz=1), "unknown setting 'zzz'$"),
        (lambda: playfield.train("sac"), "choose from rainbow, dqn, a2c"),
        (lambda: playfield.train("rainbow", seed=[0, 1]), "playfield.grid"),
        (lambda: playfield.train("rainbow", callback=3), "callback should be a function"),
        (lambda: playfield.train("rainbow", loggers=[print]), "playfield.Logger"),
        (lambda: playfield.train(dict), "subclass of playfield.Algorithm"),
        (lambda: playfield.load(3), "neither a Run"),
        (lambda: playfield.load("missing"), "not a run folder"),
        (lambda: playfield.Run("missing"), "not a run folder"),
        (lambda: playfield.evaluate("missing", episodes=2.5), "episodes = 2.5"),
    ],
)
def test_bad_input_raises_an_input_error_and_leaves_nothing(call, message):
    with pytest.raises(playfield.InputError, match=message):
        call()
    assert not list(Path().iterdir())


def test_a_saved_run_refuses_changes_that_would_make_it_another():
    run = playfield.train(**QUICK, steps=400)
    for call in (playfield.resume, playfield.evaluate, playfield.load):
        with pytest.raises(playfield.InputError, match="cannot change gamma"):
            call(run, gamma=0.5)
    with pytest.raises(playfield.InputError, match="device = 'gpu'"):
        playfield.load(run, device="gpu")

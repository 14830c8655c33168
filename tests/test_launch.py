import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from playfield.cluster.backends.signals import SIGNALS
from playfield.learners.rainbow.config import RainbowConfig

from helpers import ROOT


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "choose an algorithm with --algo: rainbow"),
        ("--algo rainbwo", "the nearest is 'rainbow'"),
        ("evl run", "the nearest is 'eval'"),
        ("--algo rainbow --env PongNoFrameSkip-v4", "the nearest is 'PongNoFrameskip-v4'"),
        ("--algo rainbow --env nowhere:Game-v0", "cannot import 'nowhere'"),
        ("--algo rainbow --env Pendulum-v1", "continuous actions"),
        ("--algo rainbow --preset papr", "the nearest is 'paper'"),
        ("--algo rainbow --lerning-rate 1", "the nearest is '--learning-rate'"),
        ("--algo rainbow --steps", "--steps"),
        ("--algo rainbow --steps 0", "steps = '0'"),
        ("--algo rainbow --steps many", "steps = 'many'"),
        ("--algo rainbow --gamma 1.5", "gamma"),
        ("--algo rainbow --learning-rate nan", "learning_rate"),
        (
            "--algo rainbow --tower huge",
            "'tiny', 'compact', 'small', 'nature', 'hexagon', 'impala', 'residual' or module:Class",
        ),
        ("--algo rainbow --value-min 5 --value-max 1", "value_min"),
        ("--algo rainbow --actor-priorities", "--no-distributional"),
        ("--algo rainbow --learners 3", "learners"),
        ("--algo rainbow --inline --address auto", "exclude each other"),
        ("--algo rainbow --config missing.yaml", "missing.yaml"),
        ("--algo rainbow --out used", "already in use"),
        ("--algo rainbow --out used/notes.txt", "already in use"),
        ("--algo rainbow --out used/notes.txt/run", "not a writable folder"),
        ("--algo rainbow --capacity 2e9 --env SpaceInvadersNoFrameskip-v4", "GB of memory"),
        ("--algo rainbow --actors 4000", "more CPUs"),
        ("--algo rainbow --address somewhere", "HOST:PORT"),
        ("--algo rainbow --env CartPole-v1 CartPol-v1", "the nearest is 'CartPole-v1'"),
        ("--algo rainbow --seed 0 one", "seed = 'one'"),
        ("--algo rainbow --seed 0 1 --out used", "already in use"),
        ("--algo rainbow --seed 0 1 --actors 4000", "more CPUs"),
        (f"--algo rainbow --seed {'0 ' * 501} --env a b", "1,002 runs"),
        ("report used", "neither a run folder nor a folder of runs"),
        ("report used --out page.pdf", ".html"),
        ("eval used", "not a run folder"),
        ("eval used --episodes 0", "episodes"),
        ("eval used --video game.gif", ".mp4"),
        ("resume missing", "not a run folder"),
        ("resume used --gamma 1", "unknown flag '--gamma'"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, command, message):
    Path("used").mkdir()
    Path("used/notes.txt").write_text("mine")
    code, stdout, stderr = cli(*command.split())
    assert (code, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert sorted(map(str, Path().rglob("*"))) == ["used", "used/notes.txt"]


def test_a_dead_address_is_refused_at_once(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, _, stderr = cli("--algo=rainbow", f"--address=127.0.0.1:{unused.getsockname()[1]}")
    assert code == 2 and "cannot join Ray" in stderr


def test_help_has_every_setting_and_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", ROOT / "launch.py", "--algo=rainbow", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "ray", "gymnasium", "matplotlib"}
    for name, field in RainbowConfig.model_fields.items():
        is_flag = f"--{name.replace('_', '-')} " in done.stdout
        assert is_flag == (name not in ("automatic", "code")) and field.description


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_outside_training_gives_its_exit_code(cli, monkeypatch, number):
    monkeypatch.setattr("playfield.cluster.api.train_run", lambda *_: signal.raise_signal(number))
    assert cli("--algo=rainbow") == (128 + number, "", "Stopped.\n")

"""A user's own tower, loss and algorithm, inline. test_ray.py has them on Ray."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import playfield
from playfield.cluster.run.folder import RunFolder
from playfield.replay.common.plugins import snapshot

from helpers import ROOT
from tiny import TINY, TINY_A2C, TINY_CURIOSITY, TINY_STYLES, keywords

EXAMPLES = ROOT / "docs" / "examples"
QUIET = ("--inline", "--no-video", "--eval-episodes=4")
PICTURES = ("--env=fixtures:Scattered-v0", "--tower=my_tower:BatchNormTower")
PQN = ("--algo=pqn:PQN", "--env=fixtures:Cue-v0", "--rollout-steps=4", "--minibatches=2")
PQN += ("--learning-rate=3e-3", "--learner-threads=1", "--hidden-units=32", *QUIET)
TOWER = """
from torch import nn
from parts import WIDTH

class Tower(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[0], WIDTH, 8, 8), nn.Dropout(0.1), nn.Flatten())
"""


@pytest.fixture(autouse=True)
def users_folder(cli):
    for example in EXAMPLES.glob("*.py"):
        shutil.copy(example, ".")
    Path("mine.py").write_text(TOWER)
    Path("parts.py").write_text("WIDTH = 4")
    yield
    as_a_new_process()


def as_a_new_process():
    for name in ("mine", "parts", "broken", "my_tower", "my_loss", "pqn"):
        sys.modules.pop(name, None)
    snapshot._snapshots.clear()
    snapshot._imported.clear()
    sys.path[:] = [each for each in sys.path if not Path(each, "parts.py").exists()]
    for name in [each for each in sys.modules if each.startswith(("playfield_code_", "lab"))]:
        del sys.modules[name]


def weights(run):
    return max(Path(run).glob("checkpoints/0*/weights.safetensors")).read_bytes()


def width(agent):
    return next(m for m in agent.module.modules() if isinstance(m, torch.nn.Conv2d)).out_channels


def test_a_tower_and_a_loss_give_the_same_weights_inline_and_in_a_grid(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    flags = *TINY, *PICTURES, *QUIET, "--algo=my_loss:ConservativeRainbow", "--steps=700"
    assert cli(*flags, "--penalty=0.5", "--seed=1", "--out=one")[::2] == (0, "")
    assert cli(*flags, "--penalty=0.5", "--seed", 0, 1, "--out=grid")[::2] == (0, "")
    assert cli(*flags, "--penalty=0", "--seed=1", "--out=none")[0] == 0
    assert weights("one") == weights("grid/fixtures-Scattered-v0-seed1") != weights("none")

    Path("my_loss.py").write_text(Path("my_loss.py").read_text() + "# edited")
    code, _, stderr = cli(*flags, "--penalty=0.5", "--seed", 0, 1, 2, "--out=grid")
    assert code == 2 and "files have changed" in stderr
    as_a_new_process()
    Path("my_loss.py").write_text("raise SystemExit('a report imported a plug-in')")
    assert cli("report", "grid", "none")[::2] == (0, "")
    assert "penalty 0.5" in Path("report.html").read_text()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("algo", [TINY, TINY_A2C], ids=["rainbow", "a2c"])
def test_batch_norm_learns_its_statistics_and_acts_in_eval_mode(cli, algo, precision):
    flags = *algo, *PICTURES, *QUIET, f"--precision={precision}", "--steps=600", "--out=run"
    assert cli(*flags)[::2] == (0, "")
    assert cli("resume", "run", "--steps=900")[::2] == (0, "")
    agent = playfield.load("run")
    norm = next(m for m in agent.module.modules() if isinstance(m, torch.nn.BatchNorm2d))
    before = norm.running_mean.clone()
    agent.act(agent.make_env().reset(seed=0)[0])
    assert before.any() and torch.equal(before, norm.running_mean) and not norm.training


def test_a_tower_serves_the_algorithms_that_learn_from_datasets_too(cli):
    flags = *QUIET, "--tower=mine:Tower", "--steps=1500", "--model-updates=3", "--out=run"
    assert cli(*TINY_CURIOSITY, *flags)[::2] == (0, "")
    flags = *QUIET, "--tower=mine:Tower", "--dataset=run/dataset", "--steps=4", "--out=styles"
    assert cli(*TINY_STYLES, *flags, "--env=fixtures:Lottery-v0")[::2] == (0, "")
    assert width(playfield.load("run")) == width(playfield.load("styles")) == 4


def test_pqn_learns_resumes_and_shows_its_own_flags(cli):
    assert cli(*PQN, "--steps=3000", "--q-lambda=0.5", "--out=run")[::2] == (0, "")
    assert cli("resume", "run", "--steps=8000")[::2] == (0, "")
    assert json.loads(cli("eval", "run", "--json")[1])["mean"] == 1
    assert "--q-lambda X" in cli("--algo=pqn:PQN", "--help")[1]


def test_a_run_keeps_its_code_until_it_is_told_to_take_the_users(cli):
    flags = *TINY, *PICTURES, *QUIET, "--tower=mine:Tower", "--steps=400"
    assert cli(*flags, "--out=narrow")[0] == 0
    Path("parts.py").write_text("WIDTH = 6  # wider")
    assert cli(*flags, "--out=wide")[0] == 0  # in the process that imported the old one
    assert [width(playfield.load(run)) for run in ("narrow", "wide")] == [4, 6]

    as_a_new_process()
    code, stdout, _ = cli("resume", "narrow", "--steps=600")
    assert code == 0 and "parts.py changed after the run began" in stdout
    Path("mine.py").write_text(TOWER.replace("0.1", "0.3"))
    as_a_new_process()
    assert cli("resume", "wide", "--steps=600", "--update-code")[::2] == (0, "")
    as_a_new_process()
    for file in ("mine.py", "parts.py"):
        Path(file).unlink()
    shares = {m.p for m in playfield.load("wide").module.modules() if hasattr(m, "p")}
    assert shares == {0.3} and width(playfield.load("narrow")) == 4


def test_someone_elses_plug_in_runs_only_with_trust(cli, monkeypatch, tmp_path_factory):
    Path("pqn.py").write_text(Path("pqn.py").read_text() + "open('imported', 'w').close()")
    assert cli(*PQN, "--env=CartPole-v1", "--steps=100", "--out=run")[0] == 0
    as_a_new_process()
    Path("imported").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("another")))
    for command in (
        "eval run",
        "eval run --own-flag=1",
        "resume run --steps=200",
        "record run --out=data",
        "--config=run/config.yaml",
        "--config=run/config.yaml --help",
    ):
        code, _, stderr = cli(*command.split())
        assert code == 2 and "add --trust" in stderr and not Path("imported").exists()
    assert cli("eval", "run", "--episodes=1", "--trust")[0] == 0

    as_a_new_process()
    next(Path("run/code").glob("*/pqn.py")).write_text("raise SystemExit('swapped')")
    code, _, stderr = cli("eval", "run")
    assert code == 2 and "has been edited" in stderr


LOSS = "import playfield\nclass X(playfield.Rainbow):\n    def loss(self, config, step):\n        "
MODULE = "from torch import nn\nclass X(nn.Module):\n    def __init__(self, shape):\n"
MODULE += "        super().__init__()\n    def forward(self, x):\n        "


@pytest.mark.parametrize(
    ("flag", "source", "message"),
    [
        ("--tower=nowhere:X", "", "No module named 'nowhere'"),
        ("--tower=mine:Towr", "", "the nearest is 'Tower'"),
        ("--tower=mine.py:Tower", "", "such as my_code:MyClass"),
        ("--tower=./mine.py:Tower", "", "such as my_code:MyClass"),
        ("--tower=broken:X", "def X(:", "SyntaxError"),
        ("--tower=broken:X", "\n1 / 0", "broken.py, line 2"),
        ("--tower=broken:X", "import sys; sys.exit(3)", "SystemExit"),
        ("--tower=broken:X", "X = lambda: 0", "TypeError"),
        ("--tower=broken:X", "X = lambda shape: 0", "should make an nn.Module"),
        ("--tower=broken:X", MODULE + "return x", "should return features (2, F)"),
        ("--tower=broken:X", MODULE + "return x.view(min(len(x), 2), -1)[:, :9]", "failed"),
        ("--tower=broken:X", MODULE + "return x.mean((2, 3)).squeeze()", "features (1, F)"),
        ("--algo=broken:X", "X = 3", "subclass of playfield.Algorithm"),
        ("--algo=broken:X", LOSS + "return step.q_valeus", "broken.py, line 4"),
        ("--algo=broken:X", LOSS + "return step.q_taken.mean()", "(losses, priorities)"),
    ],
)
def test_a_broken_plug_in_gets_one_line_before_ray_starts(cli, flag, source, message):
    Path("broken.py").write_text(source)
    code, stdout, stderr = cli(*TINY, *PICTURES, flag)
    assert (code, stdout, stderr.count("\n")) == (2, "", 1) and message in stderr, stderr
    assert not Path("runs").exists()


def test_the_traceback_is_one_flag_away(cli):
    Path("broken.py").write_text("import playfield\nclass X(playfield.Algorithm): pass")
    assert "should define phases()" in cli("--algo=broken:X")[2]
    Path("broken.py").write_text(LOSS + "return {}['key']")
    as_a_new_process()
    assert cli(*TINY, "--algo=broken:X")[2].endswith("--traceback shows more\n")
    assert "return {}['key']" in cli(*TINY, "--algo=broken:X", "--traceback")[2]


def test_a_tower_on_an_env_with_no_image_is_refused(cli):
    code, _, stderr = cli(*TINY, "--tower=mine:Tower", "--env=CartPole-v1")
    assert code == 2 and "this env shows none" in stderr


def test_a_subclasss_own_default_wins_over_the_preset_that_it_inherits():
    class Patient(playfield.Rainbow):
        class Config(playfield.Rainbow.Config):
            gamma: float = 0.999
            label: str = "Mixed Case"

    settings = keywords(TINY) | {"algo": Patient, "label": "Kept As Typed"}
    config = playfield.train(**settings, inline=True, steps=400, eval_episodes=0).config
    assert (config["gamma"], config["label"], config["tower"]) == (
        0.999,
        "Kept As Typed",
        "compact",
    )


def test_a_class_from_a_script_opens_later_without_running_the_script_again(cli):
    Path("script.py").write_text(f"""
import playfield
from torch import nn
from parts import WIDTH

open("ran", "x")
for EXTRA in (1, 3):
    class Tower(nn.Sequential):
        def __init__(self, shape):
            super().__init__(nn.Conv2d(shape[0], WIDTH + EXTRA, 8, 8), nn.Flatten())

    settings = {keywords(TINY) | {"env": "hexagon"}!r}
    settings |= dict(inline=True, steps=400, eval_episodes=0)
    playfield.train(**settings, tower=Tower, out=f"run{{EXTRA}}")
""")
    subprocess.run([sys.executable, "script.py"], check=True)
    Path("parts.py").unlink()
    assert [width(playfield.load(run)) for run in ("run1", "run3")] == [5, 7]


def test_each_run_of_a_sweep_keeps_the_code_and_constants_that_it_trained_with(cli):
    Path("pay.py").write_text("""
import gymnasium
class Paid(gymnasium.RewardWrapper):
    scale = 1
    def reward(self, reward): return self.scale
""")
    Path("script.py").write_text("""
import gymnasium, playfield, pay

def train(wrapper, out):
    settings = dict(env="CartPole-v1", inline=True, steps=200, eval_episodes=0)
    playfield.train("a2c", wrapper=wrapper, out=out, **settings)

class Shaped(gymnasium.RewardWrapper):
    def reward(self, reward): return WEIGHT
if WEIGHT := 0:
    class Shaped(gymnasium.RewardWrapper):
        def reward(self, reward): return 100
for WEIGHT in (2, 3):
    train(Shaped, f"run{WEIGHT}")
for pay.Paid.scale in (4, 5):
    train(pay.Paid, f"run{pay.Paid.scale}")
for weight in (2, 3, 4, 5):
    result = playfield.evaluate(f"run{weight}", episodes=1)
    assert result.scores[0] == weight * result.lengths[0], weight
class Shaped(gymnasium.RewardWrapper):
    pass
""")
    subprocess.run([sys.executable, "script.py"], check=True)
    for weight in (2, 3, 4, 5):
        result = playfield.evaluate(f"run{weight}", episodes=1)
        assert result.scores[0] == weight * result.lengths[0]


def test_a_network_without_the_encoder_and_metrics_of_any_name_and_type():
    Path("plain.py").write_text("""
import playfield, torch
from pqn import PQN, PQNLearner

class Mlp(torch.nn.Linear):
    def __init__(self, spec):
        super().__init__(4, 2)
        self.spec = spec
    def forward(self, obs):
        (vector,) = playfield.unpack(self.spec.obs, obs).values()
        return super().forward(vector).float()

class Noting(PQNLearner):
    def update(self, batch, progress):
        return super().update(batch, progress) | {"score": -7, "env_steps": -1}
    def validate(self, batches):
        return {"loss": torch.tensor(0.5)}

class Plain(PQN):
    def network(self, config, spec): return Mlp(spec)
    def learner(self, config, network, context): return Noting(config, network, context)
""")
    shutil.copy(EXAMPLES / "pqn.py", ".")
    run = playfield.train("plain:Plain", env="CartPole-v1", inline=True, steps=900, eval_episodes=0)
    line, held_out = run.metrics[-2:]
    assert line["learner_score"] == -7 and line["score"] > 0 and line["env_steps"] > 0
    assert held_out["held_out_loss"] == 0.5
    agent = playfield.load(run)
    obs = agent.make_env().reset(seed=0)[0]
    expected = agent.module(torch.tensor(obs)[None])[0].detach()
    np.testing.assert_allclose(agent.outputs(obs)["output"], expected, rtol=1e-5)
    again = playfield.train(config=run.config)
    np.testing.assert_equal(
        *(RunFolder(each.path).latest().read("weights") for each in (run, again))
    )


def test_a_script_class_that_cannot_be_written_down_says_so_now_and_later(cli):
    Path("script.py").write_text(f"""
import argparse, playfield
from torch import nn

args, ACTIVATION = argparse.Namespace(width=3), nn.Tanh
class Tower(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[0], args.width, 8, 8), ACTIVATION(), nn.Flatten())

shape = object()  # which is not the `shape` that the class uses
settings = {keywords(TINY) | {"env": "hexagon", "inline": True, "steps": 400, "video": False}!r}
playfield.train(**settings, tower=Tower, out="kept")
args.width = type("Four", (int,), {{"__repr__": object.__repr__}})(4)
playfield.train(**settings, tower=Tower, out="lost")
""")
    done = subprocess.run([sys.executable, "script.py"], check=True, capture_output=True, text=True)
    assert done.stderr.count("UserWarning: only the process") == 1
    assert width(playfield.load("kept")) == 3
    with pytest.raises(playfield.InputError, match="the script's `args`"):
        playfield.load("lost")


def test_update_code_takes_an_edited_algorithm_and_its_own_flags_work_on_resume(cli):
    source = "import playfield\nfrom typing import Annotated\nclass X(playfield.Rainbow):\n"
    source += "    class Config(playfield.Rainbow.Config):\n"
    source += "        size: Annotated[int, playfield.Mark.RESUMABLE] = 1\n"
    Path("broken.py").write_text(source)
    assert cli(*TINY, *QUIET, "--algo=broken:X", "--steps=400", "--out=run")[0] == 0
    Path("broken.py").write_text(source + "    def loss(self, config, step): raise KeyError('new')")
    as_a_new_process()
    code, stdout, _ = cli("resume", "run", "--steps=600", "--size=2")
    assert code == 0 and "broken.py changed" in stdout and playfield.Run("run").config["size"] == 2
    as_a_new_process()
    assert "KeyError: 'new'" in cli("resume", "run", "--steps=800", "--update-code")[2]


def test_an_edited_package_opens_as_it_was_with_its_late_imports_and_its_data(cli, monkeypatch):
    Path("lab/nets").mkdir(parents=True)
    Path("lab/__init__.py").touch()
    Path("lab/nets/extra.txt").write_text("1")
    Path("lab/nets/sizes.py").write_text("MORE = 2")
    Path("lab/nets/tower.py").write_text("""
from pathlib import Path
from torch import nn

def make(shape):
    import parts, lab.nets.sizes
    from .sizes import MORE
    extra = int(Path(__file__).with_name("extra.txt").read_text())
    width = parts.WIDTH + MORE + lab.nets.sizes.MORE + extra
    return nn.Sequential(nn.Conv2d(shape[0], width, 8, 8), nn.Flatten())
""")
    flags = *TINY, *PICTURES, *QUIET, "--tower=lab.nets.tower:make", "--steps=400"
    for run in ("lab/runs/a", "lab/runs/b"):
        assert cli(*flags, f"--out={run}")[0] == 0
    assert playfield.Run("lab/runs/a").config["code"] == playfield.Run("lab/runs/b").config["code"]
    Path("lab/nets/sizes.py").write_text("MORE = 20")
    Path("parts.py").write_text("WIDTH = 40")
    as_a_new_process()
    assert width(playfield.load("lab/runs/a")) == 9

    # A folder that only the run names is not believed.
    as_a_new_process()
    shutil.copytree("lab/nets", "theirs/lab/nets")
    origins = next(Path("lab/runs/a/code").glob("*/origins.json"))
    origins.write_text(json.dumps({"lab": str(Path("theirs").absolute())}))
    with pytest.raises(playfield.PluginError, match="No such file"):
        playfield.load("lab/runs/a")


def test_a_module_that_was_edited_after_its_import_trains_as_it_is_recorded(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("mine")
    Path("parts.py").write_text("WIDTH = 7  # since edited")
    settings = keywords((*TINY, *PICTURES)) | {"tower": "mine:Tower", "eval_episodes": 0}
    run = playfield.train(**settings, inline=True, steps=400)
    as_a_new_process()
    assert width(playfield.load(run)) == 7


def test_a_frozen_part_stays_in_eval_mode_and_a_mask_may_be_infinite(cli):
    Path("mine.py").write_text("""
import torch
from torch import nn

def tower(shape):
    frozen = nn.BatchNorm2d(shape[0]).eval()
    frozen.register_buffer("mask", torch.tensor(-torch.inf))
    return nn.Sequential(frozen, nn.Conv2d(shape[0], 2, 8, 8), nn.Flatten())
""")
    assert cli(*TINY, *PICTURES, *QUIET, "--tower=mine:tower", "--steps=500", "--out=run")[0] == 0
    buffers = dict(playfield.load("run").module.named_buffers())
    assert not any(each.any() for name, each in buffers.items() if "running_mean" in name)

"""An exported agent plays under ONNX Runtime as the loaded one does."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import playfield
from playfield.actors.export import graph
from playfield.actors.export.check import open_session
from playfield.actors.export.draws import Draws
from playfield.cluster.tasks import export_onnx

from helpers import ROOT, played_dataset
from tiny import TINY, TINY_A2C, TINY_CURIOSITY, TINY_DT, TINY_STYLES, keywords

EXAMPLES = ROOT / "docs" / "examples"
Player = runpy.run_path(EXAMPLES / "onnx_player.py")["Player"]
TALLY = {"dataset": "data", "env": "fixtures:Tally-v0"}
PONG = {"env": "PongNoFrameskip-v4", "envs_per_actor": 2, "steps": 400}
RUNS = {
    "pong": keywords(TINY) | PONG | {"eval_epsilon": 0},
    "btr": keywords(TINY)
    | {"preset": "btr", "env": "fixtures:CueImage-v0", "frame_size": 36, "stream_units": 8}
    | {"steps": 320, "eval_epsilon": 0},
    "views": keywords(TINY_A2C)
    | {"env": "fixtures:Scattered-v0", "steps": 300, "eval_greedy": True}
    | {"tower": "my_tower:BatchNormTower", "frame_size": 36},
    "curiosity": keywords(TINY_CURIOSITY)
    | {"steps": 400, "model_updates": 3, "collect_episodes": 20, "eval_greedy": True},
    "styles": keywords(TINY_STYLES) | TALLY | {"steps": 10},
    "dt": keywords(TINY_DT) | TALLY | {"steps": 30, "blocks": 1},
    "pqn": {"algo": "pqn:PQN", "env": "FrozenLake-v1", "steps": 300, "envs_per_actor": 4}
    | {"env_kwargs": {"map_name": "8x8"}},
    "memory": {"algo": "onnx_plugins:WithMemory", "env": "fixtures:Signs-v0"},
    "moods": {"algo": "onnx_plugins:WithMoods", "env": "fixtures:Signs-v0"},
    "habits": {"algo": "onnx_plugins:WithHabits", "env": "fixtures:Signs-v0"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def trained(folder, cli, monkeypatch):
    """Returns a run's path. Each is trained once, so a later test's user must trust it."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def trained(name):
        settings = RUNS[name] | {"inline": True, "eval_episodes": 0, "learner_threads": 1}
        if "dataset" in settings:
            settings["dataset"] = str(folder / "data")
            if not (folder / "data").exists():
                played_dataset(folder / "data", "fixtures:Tally-v0", 60)
        if not (folder / name).exists():
            playfield.train(**settings, out=folder / name)
        playfield.load(folder / name, trust=True)
        return folder / name

    yield trained
    for module in ("pqn", "my_tower"):
        sys.modules.pop(module, None)


def names(values):
    return " ".join(each.name for each in values)


def assert_plays_alike(agent, session, count, steps=30):
    """Each side keeps its own memory, through episodes that end at different steps."""
    envs, player = SyncVectorEnv([agent.make_env] * count), Player(session, count)
    obs, reward, ended = envs.reset(seed=0)[0], np.zeros(count), np.arange(count) == 1
    agent.reset()
    for _ in range(steps):
        got = player.step(obs, reward)
        if "next_state.hidden" not in got:  # that plug-in has no `outputs`
            for name, value in agent.outputs(obs, reward).items():
                np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-5)
        assert got["action"].tolist() == agent.act(obs, reward).tolist()
        obs, reward, terminated, truncated, _ = envs.step(got["action"])
        agent.reset(ended)
        player.reset(ended)
        ended = terminated | truncated
    envs.close()


@pytest.mark.parametrize(
    ("name", "play", "inputs", "outputs"),
    [
        ("pong", {}, "obs", "action q_values"),
        ("btr", {}, "obs", "action q_values"),
        ("views", {}, "obs.picture obs.more/0 obs.more/1", "action probabilities value"),
        ("styles", {"temperature": 0}, "obs", "action probabilities value"),
        (
            "curiosity",
            {},
            "obs.screen obs.cue obs.variables is_first state.state",
            "action probabilities value next_state.state",
        ),
        (
            "dt",
            {"temperature": 0, "target_return": 7},
            "obs reward is_first last_action state.state state.return_to_go state.timestep",
            "action probabilities return_to_go "
            "next_state.state next_state.return_to_go next_state.timestep",
        ),
    ],
    ids=["rainbow", "btr", "a2c", "styles", "curiosity", "dt-rwkv"],
)
def test_each_algorithm_plays_as_its_loaded_agent(trained, cli, name, play, inputs, outputs):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in play.items()]
    code, printed, stderr = cli("export", "onnx", trained(name), "--out=agent.onnx", *flags)
    assert (code, stderr, printed.count("\n")) == (0, "", 6)
    assert "draws no random numbers" in printed and "matched the agent on 96 frames" in printed
    assert [path.name for path in Path().iterdir()] == ["agent.onnx"]
    onnx.checker.check_model("agent.onnx", full_check=True)
    session = open_session("agent.onnx")
    assert (names(session.get_inputs()), names(session.get_outputs())) == (inputs, outputs)
    assert {each.shape[0] for each in session.get_inputs() + session.get_outputs()} == {"batch"}
    agent = playfield.load(trained(name), **play)
    for count in (1, 3):
        assert_plays_alike(agent, session, count)
    if name == "pong":  # `act` and `outputs` share one pass
        assert [node.op_type for node in onnx.load("agent.onnx").graph.node].count("Conv") == 3


def test_a_plug_in_with_recurrent_cores_needs_no_export_code(trained):
    run = trained("memory")
    session = open_session(str(playfield.export_onnx(run, "agent.onnx", greedy=True)))
    assert names(session.get_inputs()) == "obs reward is_first last_action state.hidden state.cell"
    assert names(session.get_outputs()) == "action next_state.hidden next_state.cell"
    with Draws(greedy=True).in_use():
        assert_plays_alike(playfield.load(run), session, 3)


def test_a_state_that_is_drawn_or_changed_in_place_is_carried(trained):
    player = Player(open_session(str(playfield.export_onnx(trained("moods"), "agent.onnx"))), 200)
    obs = np.zeros((200, *player.session.get_inputs()[0].shape[1:]), np.float32)
    moods = player.step(obs)["action"]
    assert set(moods) == set(range(6))
    assert (player.step(obs, reward=2)["action"] == (moods + 2 + 1) % 6).all()
    assert (player.step(obs, reward=2)["action"] == (moods + 4) % 6).all()


def test_the_file_describes_its_agent_and_nothing_of_this_machine(trained, capsys):
    run = trained("pqn")
    data = playfield.export_onnx(run, "agent.onnx").read_bytes()
    assert capsys.readouterr() == ("", "")
    for private in (run.parent, ROOT, sys.prefix, ".py", "8x8"):
        assert str(private).encode() not in data
    session = open_session(data)
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    agent = playfield.load(run)
    assert facts["protocol"] == agent.spec.protocol | {"env_kwargs": ["map_name"]}
    assert (facts["algo"], facts["playfield_version"]) == ("pqn:PQN", playfield.__version__)
    assert_plays_alike(agent, session, 2)


def test_paths_and_passwords_are_cut_from_settings():
    given = {"env": "labs/me/maze.cfg", "play": {"a": "/home/me/x", "b": "s3://me:pw@host/x"}}
    kept = {"env": "maze.cfg", "play": {"a": "x", "b": "s3://host/x"}}
    assert export_onnx._shareable(given | {"id": "ALE/Pong-v5"}) == kept | {"id": "ALE/Pong-v5"}


@pytest.mark.parametrize("habit", ["epsilon", "softmax", "torch"])
def test_the_file_draws_each_action_as_often_as_the_agent(trained, habit):
    run = trained("habits")
    session = open_session(str(playfield.export_onnx(run, "agent.onnx", habit=habit)))
    assert names(session.get_outputs()) == "action mean outputs.reward same again"
    agent = playfield.load(run, habit=habit)
    obs = np.repeat(agent.make_env().reset(seed=0)[0][None], 40_000, 0)
    first, second = (session.run(["action"], {"obs": obs})[0] for _ in range(2))
    assert (first != second).any()
    shares = [np.bincount(each, minlength=6) / len(obs) for each in (first, agent.act(obs))]
    np.testing.assert_allclose(*shares, atol=0.02)  # which is over five standard deviations


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("uniform", (-1, 3)), ("integers", (2, 5)), ("gumbel", (1, 2)), ("normal", (1, 2))],
)
def test_draws_follow_numpys_distributions(method, arguments):
    torch.manual_seed(0)
    generators = Draws(greedy=False), np.random.default_rng(0)
    samples = [np.asarray(getattr(each, method)(*arguments, 100_000)) for each in generators]
    quantiles = [np.quantile(each, [0.05, 0.25, 0.5, 0.75, 0.95]) for each in samples]
    np.testing.assert_allclose(*quantiles, atol=0.15)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("item", "reads a tensor's values in Python"),
        ("loop", "one batch size only"),
        ("bytes", "read them with playfield.Encoder"),
        ("numpy", "draws from NumPy"),
        ("beta", "rng.beta"),
        ("counter", "gives another `action`"),
    ],
)
def test_a_policy_that_no_graph_can_follow_gets_one_line(trained, refuses, habit, reason):
    Path("agent.onnx").write_text("an earlier export")
    command = "export", "onnx", trained("habits"), "--out=agent.onnx", f"--habit={habit}"
    refuses(*command, naming=reason)
    assert Path("agent.onnx").read_text() == "an earlier export"


def test_bad_input_gets_one_line(trained, refuses, monkeypatch, tmp_path):
    command = "export", "onnx", trained("habits")
    refuses(*command, naming="--out")
    for out in ("agent.pt", "nowhere/agent.onnx"):
        refuses(*command, "--out", out, naming="an .onnx file in a folder that exists")
    refuses(*command, "--out", (tmp_path / "a.onnx").as_uri(), naming="a local file")
    refuses(*command, "--out=a.onnx", "--style=1", naming="--style is not a setting")
    refuses(*command, "--out=a.onnx", "--checkpoint=7", naming="7")
    refuses("export", "--out=a.onnx", "ONNX", "nothing", naming="nothing")
    refuses("export", "onx", "run", "--out=a.onnx", naming="the nearest is 'onnx'")
    monkeypatch.setattr(graph, "MAX_WEIGHT_BYTES", 100)
    refuses(*command, "--out=a.onnx", naming="a file holds 2 GB")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a stranger"))
    refuses(*command, "--out=a.onnx", naming="--trust")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    refuses(*command, "--out=a.onnx", naming="`onnx` extra")


def test_without_onnxruntime_the_file_is_written_unchecked(trained, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    code, printed, _ = cli("export", "onnx", trained("habits"), "--out=agent.onnx")
    assert code == 0 and "has not been checked" in printed
    assert names(onnx.load("agent.onnx").graph.input) == "obs"

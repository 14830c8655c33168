"""Lists of values: how they are read, checked and named. Nothing here trains."""

import json
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml

import playfield
from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.grid import runner, variants
from playfield.cluster.grid.axes import combinations
from playfield.cluster.grid.env_sets import ENV_SETS
from playfield.cluster.report.humans import SCORES

from helpers import ROOT

POLE = "--algo=rainbow --env=CartPole-v1"


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    for name in ("my_loss", "pqn", "noted"):
        sys.modules.pop(name, None)


@pytest.fixture
def started(cli, monkeypatch):
    """Stands in for the training: each new run only writes its settings, and is listed here."""
    names = []

    class Supervisor:
        def __init__(self, trials, folder, *_):
            self.trials, self.place = trials, Path(folder.place)

        def run(self, signals):
            names.clear()
            for trial in self.trials:
                file = self.place / trial.name / "config.yaml"
                settings = trial.variant.in_force | {"seed": trial.seed}
                if not file.exists():
                    names.append(trial.name)
                    file.parent.mkdir()
                    file.write_text(yaml.safe_dump(settings))

    monkeypatch.setattr(runner, "Supervisor", Supervisor)
    return names


@pytest.fixture
def new_runs(cli, started):
    def run(command):
        code, _, stderr = cli(*shlex.split(command))
        assert code == 0, stderr
        return list(started)

    return run


def printed(cli, command, *names):
    code, stdout, stderr = cli(*shlex.split(command), "--print-config")
    assert code == 0, stderr
    return [tuple(run.get(name) for name in names) for run in yaml.safe_load_all(stdout)]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--seed 1 0 1", "seed1 seed0"),
        ("--n-step 1 3 --seed 0 1", "n_step=1-seed0 n_step=3-seed0 n_step=1-seed1 n_step=3-seed1"),
        ("--learning-rate 1e-3 0.001 3E-5", "learning_rate=0.001-seed0 learning_rate=3e-05-seed0"),
        ("--learning-rate 1e-3 0.001", "seed0"),
        ("--noisy True no off", "noisy=true-seed0 noisy=false-seed0"),
        ("--max-grad-norm none 10", "max_grad_norm=none-seed0 max_grad_norm=10-seed0"),
        ("--value-min -1 auto", "value_min=-1-seed0 value_min=auto-seed0"),
        ("--preset Quick paper", "preset=quick-seed0 preset=paper-seed0"),
        (
            "--n-step 1 3 --algo rainbow a2c",
            "algo=rainbow-n_step=1-seed0 algo=rainbow-n_step=3-seed0 algo=a2c-seed0",
        ),
    ],
)
def test_each_combination_gets_one_readable_name(new_runs, flags, names):
    assert new_runs(f"{POLE} {flags}") == [f"CartPole-v1-{name}" for name in names.split()]
    assert new_runs(f"{POLE} {flags}") == [] and len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("frame_skip", "2 4"),
        ("tower", "tiny nature"),
        ("frame_size", "42 84"),
        ("all_actions", "true false"),
    ],
)
def test_an_env_that_a_list_does_not_affect_is_trained_once(new_runs, name, values):
    command = f"--algo a2c --env CartPole-v1 Pong-v4 --out grid --{name.replace('_', '-')}"
    pongs = [f"Pong-v4-{name}={value}-seed0" for value in values.split()]
    assert new_runs(f"{command} {values}") == ["CartPole-v1-seed0", *pongs]
    assert new_runs(f"{command} {values.split()[1]}") == []


def test_a_new_list_keeps_the_runs_that_had_one_of_its_values(new_runs, refuses):
    pong = "--algo rainbow --env Pong-v4 --out grid"
    assert new_runs(f"{pong} --seed 0 1") == ["Pong-v4-seed0", "Pong-v4-seed1"]
    assert new_runs(f"{pong} --frame-skip 4 2") == ["Pong-v4-frame_skip=2-seed0"]
    assert new_runs(f"{pong} --n-step 1 5") == ["Pong-v4-frame_skip=auto-n_step=1-seed0"]
    refuses(*pong.split(), "--n-step", 1, 6, "--gamma=0.5", naming="gamma = 0.5, but the grid has")
    refuses(*pong.split(), "--n-step", 1, 6, "--preset=paper", naming="preset = 'paper', but")
    refuses(*pong.split(), "--n-step", 1, 6, "--name=other", naming="name = 'other', but")


def test_lists_of_presets_and_budgets_continue_though_other_settings_follow_them(new_runs, refuses):
    command = f"{POLE} --out grid --preset quick paper --minutes none 2"
    assert len(new_runs(command)) == 4 and len(new_runs(f"{command} 3")) == 2
    refuses(*command.split(), "--n-step=3", naming="n_step = 3, but the grid has 5")


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_commands_gives_each_experiment_exactly_one_folder(started, seed):
    rng = random.Random(seed)
    space = {"n_step": [1, 3, 6], "gamma": [0.9, 0.975], "noisy": [True, False], "seed": [0, 1]}
    space["env"] = ["CartPole-v1", "Acrobot-v1"]
    settings = {name: [rng.choice(values)] for name, values in space.items()}
    folders = {}
    for _ in range(6):
        name = rng.choice(list(space))
        settings[name] = rng.sample(space[name], rng.randint(2, len(space[name])))
        order = rng.sample(list(settings), len(settings))
        runs = playfield.grid("rainbow", out="grid", **{name: settings[name] for name in order})
        points = [tuple(run.config[name] for name in space) for run in runs]
        assert len(set(points)) == np.prod([len(values) for values in settings.values()])
        for point, run in zip(points, runs, strict=True):
            assert all(value in settings[name] for name, value in zip(space, point, strict=True))
            assert folders.setdefault(point, run.place) == run.place
    assert len(list(Path("grid").glob("*-seed*"))) == len(folders)


def test_any_text_gives_a_distinct_and_harmless_name_and_no_secret(started):
    shutil.copy(ROOT / "docs" / "examples" / "pqn.py", ".")
    Path("noted.py").write_text(
        "import pqn\nclass Noted(pqn.PQN):\n    class Config(pqn.PQNConfig):\n"
        "        note: str = ''\n        remark: str = ''\n"
    )
    notes = ["a b", "a/b", "A-b", "../..", "", "[b]\x1b", "字" * 99 + "1", "s3://me:hunter2@host/x"]
    runs = playfield.grid(
        "noted:Noted", env="CartPole-v1", note=notes, remark=["字" * 50, "b"], out="grid"
    )
    assert len({name.casefold() for name in started}) == len(runs) == 2 * len(notes)
    assert all(re.fullmatch(r"[\w.=-]+", name) and len(name.encode()) < 200 for name in started)
    assert "hunter2" not in "".join(started) + Path("grid/grid.json").read_text()


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        ("--gamma 0.9 1 --n-step 1 0", "n_step = '0': should be greater than or equal to 1\n"),
        ("--n-step 1,3", "n_step = '1,3'"),
        ("--noisy true maybe", "noisy = 'maybe'"),
        ("--preset quick papr", "the nearest is 'paper'"),
        ("--algo rainbow a2x", "unknown algorithm 'a2x'"),
        ("--algo rainbow a2c --preset paper", "(in the run with algo = a2c)"),
        ("--actor-priorities --distributional no yes", "(in the run with distributional = yes)"),
        ("--value-max 1 --value-min 0 5", "(in the run with value_min = 5)"),
        ("--capacity 1e4 2e9 --env atari57", "(in the run with env = ALE/Alien-v5)"),
        ("--frame-skip 1 2", "frame_skip = 2, but CartPole-v1 has no use"),
        ("--tower tiny nature", "the values of tower all give the same run on CartPole-v1"),
        ("--max-episode-steps 600 700", "all give the same run"),
        ("--name my run", "name takes one value"),
        ("--env atari57 --n-step 1 2 3 --seed 0 1 2 3 4 5", "1,026 runs are more than the 1,000"),
        ("--env atari58", "unknown env 'atari58'"),
    ],
)
def test_a_bad_list_gets_one_line_before_anything_starts(refuses, flags, naming):
    refuses(*POLE.split(), *flags.split(), naming=naming)


def test_each_env_is_played_once_however_many_combinations_it_has(cli, monkeypatch):
    played, probe = [], variants.probe
    monkeypatch.setattr(variants, "probe", lambda c: played.append(c.env) or probe(c))
    command = "--algo rainbow --env CartPole-v1 hexagon --n-step 1 3 6 --seed 0 1"
    assert len(set(printed(cli, command, "env", "n_step", "seed"))) == 12
    assert played == ["CartPole-v1", "hexagon"]


def test_a_plugin_is_rehearsed_once_for_the_envs_that_have_the_same_views(cli, monkeypatch):
    shutil.copy(ROOT / "docs" / "examples" / "my_loss.py", ".")
    rehearsed = []
    monkeypatch.setattr(
        "playfield.cluster.run.plugin_check._rehearse",
        lambda config, *_: rehearsed.append((config.env, config.penalty)),
    )
    command = "--algo my_loss:ConservativeRainbow --env Pong-v4 Qbert-v4 hexagon --penalty 0 1"
    assert len(set(printed(cli, command, "env", "penalty"))) == 6
    assert rehearsed == [(env, penalty) for env in ("Pong-v4", "hexagon") for penalty in (0, 1)]


@pytest.mark.parametrize(
    "data",
    [
        b"algo: [rainbow]\nn_step: [1, 3]\nnoisy: [true, false]\n",
        "Algo: Rainbow\r\n\r\nN-Step:\r\n- 1\r\n\r\n- '3'\r\nnoisy: [Yes, OFF,]".encode(
            "utf-8-sig"
        ),
        "algo: rainbow\nn_step: [1, 3.0, 3]  # mine\nnoisy:\n  - 1\n  - 0\n".encode("utf-16"),
    ],
)
def test_a_config_file_may_hold_lists(cli, data):
    Path("grid.yaml").write_bytes(data)
    command = "--config grid.yaml --env CartPole-v1"
    expected = [(1, True), (1, False), (3, True), (3, False)]
    assert printed(cli, command, "n_step", "noisy") == expected
    assert printed(cli, f"{command} --n-step 6 --noisy", "n_step", "noisy") == [(6, True)]


def test_a_config_file_may_list_keywords_and_algorithms(cli):
    Path("grid.yaml").write_text(
        "algo: [a2c, rainbow]\nenv: CartPole-v1\nenv_kwargs:\n- null\n- {sutton_barto_reward: yes}"
    )
    keywords = [None, '{"sutton_barto_reward": true}']
    expected = [(algo, each) for algo in ("a2c", "rainbow") for each in keywords]
    assert printed(cli, "--config grid.yaml", "algo", "env_kwargs") == expected


@pytest.mark.parametrize(
    ("line", "naming"),
    [("n_step: []", "n_step is an empty list"), ("n_step: [1, [2]]", "line 1: settings are flat")],
)
def test_a_bad_list_in_a_file_is_refused(refuses, line, naming):
    Path("grid.yaml").write_text(line)
    refuses(*POLE.split(), "--config=grid.yaml", naming=naming)


def test_a_list_in_a_runs_own_file_cannot_name_a_plugin_without_trust(refuses):
    Path("theirs").mkdir()
    Path("theirs/metrics.jsonl").touch()
    Path("theirs/config.yaml").write_text("algo: [rainbow, 'theirs:Algorithm']")
    refuses("--config=theirs/config.yaml", naming="a run's own file has one value each")


def test_the_help_shows_each_settings_values(cli):
    command = "--algo rainbow a2c --env atari57 --n-step 1 3 --seed 4 5 --noisy yes no --help"
    text = " ".join(cli(*command.split())[1].split())
    for shown in ("[1 3]", "[4 5]", "[true false]", "[0.99 0.98]", "and 52 more]", "--passes N"):
        assert shown in text


@pytest.mark.parametrize("settings", [{"n_step": [1, 3]}, {"env": "atari5"}, {"seed": range(2)}])
def test_train_says_what_takes_a_list(cli, settings):
    with pytest.raises(playfield.InputError, match=r"has \d values.*`playfield.grid`"):
        playfield.train("rainbow", **settings)


def test_python_may_give_arrays_but_nothing_unordered_or_endless(started):
    runs = playfield.grid("a2c", env="CartPole-v1", gamma=np.linspace(0.5, 1, 3), seed=np.arange(2))
    assert [run.config["gamma"] for run in runs] == [0.5, 0.75, 1] * 2
    for seed, naming in [({0, 1}, "as a list, not a set"), (range(10**30), "more values than")]:
        with pytest.raises(playfield.InputError, match=naming):
            playfield.grid("a2c", seed=seed)


def test_the_env_sets_have_the_published_games_and_stickiness():
    games = {name: [game_of(env) for env in envs] for name, envs in ENV_SETS.items()}
    assert games["atari57"] == list(SCORES)
    assert games["atari5"] == ["battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert"]
    assert len(set(games["atari100k"]) & SCORES.keys()) == len(games["atari100k"]) == 26
    for name, sticky in {"atari5": 0.25, "atari57": 0.25, "atari100k": 0}.items():
        options = [gym.spec(env).kwargs for env in ENV_SETS[name]]
        assert {each["repeat_action_probability"] for each in options} == {sticky}
    found = combinations({"algo": "a2c", "env": ["Atari-5", "hexagon"]})
    assert [each.config.env for each in found] == [*ENV_SETS["atari5"], "hexagon"]


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
def test_a_grid_of_an_earlier_release_is_found_and_continued(new_runs, release):
    """Each release wrote its folder for the command below."""
    shutil.copytree(ROOT / "tests" / "formats" / f"grid-{release}", "runs")
    (folder,) = Path("runs").iterdir()
    for seed in (0, 1):
        (folder / f"CartPole-v1-seed{seed}").mkdir()
        (folder / f"CartPole-v1-seed{seed}" / "config.yaml").write_text("algo: a2c")
    command = "--algo a2c --env CartPole-v1 --steps 500 --eval-episodes 0 --inline --seed 0 1"
    assert new_runs(command) == []
    assert new_runs(f"{command} 2 --env CartPole-v1 hexagon")[-2:] == [
        "CartPole-v1-seed2",
        "hexagon-seed2",
    ]
    assert list(Path("runs").iterdir()) == [folder]
    added = new_runs(f"{command} --out {folder} --gamma 0.98 0.5")
    assert added == ["CartPole-v1-gamma=0.5-seed0", "CartPole-v1-gamma=0.5-seed1"]
    assert len(new_runs(f"{command} --gamma 0.9")) == 2 and len(list(Path("runs").iterdir())) == 2


def test_an_older_grid_is_not_continued_with_what_its_preset_has_gained(new_runs, refuses):
    command = f"{POLE} --n-step 1 3 --out grid"
    new_runs(command)
    ledger = json.loads(Path("grid/grid.json").read_text())
    del ledger["shared"]["munchausen"]
    Path("grid/grid.json").write_text(json.dumps(ledger))
    refuses(*command.split(), naming="munchausen = 0.9, but the grid has 0")
    assert len(new_runs(f"{command} --munchausen 0 --seed 7")) == 2


@pytest.mark.parametrize(
    "text", ["{", "[1]", "{}", '{"entries": [{"stem": "../x", "settings": {}}]}']
)
def test_a_broken_ledger_is_refused(new_runs, refuses, text):
    command = f"{POLE} --n-step 1 3 --out grid"
    new_runs(command)
    assert json.loads(Path("grid/grid.json").read_text())["axes"] == ["n_step"]
    Path("grid/grid.json").write_text(text)
    refuses(*command.split(), naming="grid.json is broken")


def test_the_manuals_grids_are_valid(cli, monkeypatch):
    page = (ROOT / "docs" / "comparing.md").read_text()
    sizes = []
    monkeypatch.setattr(
        playfield, "grid", lambda out, verbose, **given: sizes.append(len(combinations(given)))
    )
    Path("grid.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    for command in [*re.findall(r"(?m)^playfield (--.*)", page), "--config grid.yaml"]:
        assert cli(*shlex.split(command))[0] == 0
    assert sizes == [3, 26, 30]

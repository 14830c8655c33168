import json
import shutil
from pathlib import Path

import pytest

from playfield.cluster.report.content import Style
from playfield.cluster.report.drawing import appearance
from playfield.cluster.report.groups import code_notices, group_runs
from playfield.cluster.report.protocols import protocol_notices
from playfield.cluster.report.runs import find_runs
from playfield.cluster.report.suites import find_atari5_suites, find_suites, left_out

from fake_runs import BREAKOUT, CARTPOLE, PONG, fake_run
from helpers import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def groups():
    return group_runs(find_runs(["runs"]))[0]


def labels(*choices):
    for number, settings in enumerate(choices):
        fake_run(f"runs/{number}", 1, **{"seed": number} | settings)
    return [each.label for each in groups()]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ([{}, {"eval_every_steps": 500, "interim_episodes": 2, "wandb": "p"}], ["rainbow"]),
        ([{"n_step": 10}, {"n_step": 3}], ["rainbow, n_step 3", "rainbow, n_step 10"]),
        ([{"name": "Ours"}, {"name": "Theirs", "n_step": 1}], ["Ours", "Theirs"]),
        ([{"name": "A", "noisy": False}, {"name": "A"}], ["A, noisy false", "A, noisy true"]),
        ([{}, {"algo": "a2c"}], ["rainbow", "a2c"]),
        ([{}, {"init_from": "/a"}], ["rainbow, init_from /a", "rainbow, init_from none"]),
        ([{}, {"status": "interrupted"}], ["rainbow", "rainbow (unfinished)"]),
    ],
)
def test_a_label_has_the_name_and_the_settings_that_differ(choices, expected):
    assert labels(*choices) == expected


def test_of_many_settings_a_label_names_enough_to_tell_the_variants_apart():
    many = {"noisy": False, "dueling": False, "double": False, "gamma": 0.5}
    found = labels({}, many, many | {"n_step": 1})
    assert len(set(found)) == 3 and all(label.count(",") == 2 for label in found)


def test_labels_differ_even_if_the_values_do_only_where_they_are_cut():
    assert len(set(labels(*({"init_from": f"/{top}/{'x' * 50}"} for top in "ab")))) == 2


def test_a_hundred_variants_look_different():
    looks = (appearance(Style(number)) for number in range(100))
    assert len({(look["color"], look["marker"]) for look in looks}) == 100


def test_runs_of_different_code_are_never_pooled():
    sources = [("a",), ("a", "a"), ("b",), ("a", "b"), ()]
    assert len(set(labels(*({"sources": each} for each in sources)))) == 4
    seeds = sorted([run.config.seed for run in each.runs] for each in groups())
    assert seeds == [[0, 1], [2], [3], [4]]
    different, mixed = code_notices(groups())
    assert "different code" in different and "unrecorded" in different and "runs/3." in mixed


def test_a_repeated_seed_counts_once_and_its_score_does_not_decide_which():
    fake_run("runs/a", 99, status="interrupted")
    fake_run("runs/b", 1)
    fake_run("runs/c", 50)
    fake_run("runs/d", 3, seed=1)
    shutil.copytree("runs/d", "runs/e")
    [group], notices = group_runs(find_runs(["runs", "runs/b", "./runs/../runs/d"]))
    assert group.scores.tolist() == [1, 3] and len(notices) == 3
    assert any(
        line.startswith("runs/e is left out: it repeats seed 1 of runs/d") for line in notices
    )


def test_different_protocols_are_named_and_never_pooled():
    fake_run("runs/a", 20)
    fake_run("runs/b", 10, sticky=0.25, seed=1)
    fake_run("runs/c", 10, sticky=0.25, env="ALE/Alien-v5")
    [notice] = protocol_notices(groups())
    assert f"sticky_actions is 0.25 (rainbow on ALE/Alien-v5; rainbow on {PONG}), but 0 (" in notice
    assert [each.scores.tolist() for each in groups()] == [[10], [20], [10]]
    assert [suite.title for suite in find_suites(groups())] == [
        "2 Atari games, sticky_actions 0.25"
    ]


def test_variants_are_compared_only_on_envs_that_all_of_them_played():
    for env in (PONG, BREAKOUT, "QbertNoFrameskip-v4"):
        fake_run(f"runs/all-{env}", 1, env=env, name="all")
    for env in (PONG, BREAKOUT):
        fake_run(f"runs/two-{env}", 1, env=env, name="two")
    longest, widest = find_suites(groups())
    assert (widest.title, len(widest.groups)) == ("2 Atari games", 2)
    assert (longest.title, len(longest.groups)) == ("3 Atari games", 1)
    assert left_out(longest, groups()).endswith(": two.") and not find_atari5_suites(groups())


def test_other_envs_are_normalised_between_their_lowest_and_their_highest_score():
    for env, scores in {CARTPOLE: (500, 500, 500), "Acrobot-v1": (-100, -500, -400)}.items():
        for name, score in zip("abc", scores, strict=True):
            fake_run(f"runs/{env}-{name}", score, env=env, name=name)
    [suite] = find_suites(groups())
    scores = [[runs.item() for runs in suite.strata(variant)] for variant in suite.groups]
    assert scores == [[80, 100], [0, 100], [20, 100]]  # every curve starts at 0


def test_the_code_from_before_a_run_started_over_does_not_count():
    fake_run("runs/0", 1)
    fake_run("runs/1", 1, seed=1, sources=("crashed", "aaaa"))
    path = Path("runs/1/provenance.json")
    path.write_text(path.read_text().replace('"step": 1', '"step": 0'))
    assert [len(each.runs) for each in groups()] == [2]


def test_a_resumed_run_of_an_earlier_release_keeps_the_start_of_its_curve():
    fake_run("runs/0", 3)
    path = Path("runs/0/scores.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[-10:]))
    (run,) = find_runs(["runs"])
    assert run.training.score[:2].tolist() == [1, 2] and len(run.training.score) > 3


def note(folder, **facts):
    path = Path(folder, "provenance.json")
    path.write_text(json.dumps([each | facts for each in json.loads(path.read_text())]))


def test_runs_of_an_env_whose_module_was_edited_are_not_pooled():
    for seed, code in enumerate("aab"):
        fake_run(f"runs/{seed}", 1, env=CARTPOLE, seed=seed % 2)
        note(f"runs/{seed}", env_code=code)
    assert [len(each.runs) for each in groups()] == [2, 1]
    assert "the env's code is a" in next(protocol_notices(groups()))


@pytest.mark.parametrize(
    ("source", "updates", "sizes"),
    [("/a", (5, 5), [2]), ("/a", (5, 9), [1, 1]), ("/grid/Pong-seed{}", (5, 9), [2])],
)
def test_seeds_are_pooled_if_they_started_alike(source, updates, sizes):
    for seed in (0, 1):
        fake_run(f"runs/{seed}", 1, seed=seed, init_from=source.format(seed))
        note(f"runs/{seed}", initial_updates=updates[seed])
    assert [len(each.runs) for each in groups()] == sizes


def test_what_the_env_chose_in_the_first_release_is_no_difference():
    (run,) = find_runs([str(ROOT / "tests/formats/run-1-rainbow")])
    assert run.config.max_noops == 30 and run.settings["max_noops"] is None

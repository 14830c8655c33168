from pathlib import Path

import pytest

from playfield.learners.core.config.build import build_config, completed, read_file
from playfield.replay.common.errors import InputError

CLEAN = "algo: rainbow\nenv: CartPole-v1\nlearning_rate: 0.0003\nsteps: 2000000\nnoisy: false\n"


def from_bytes(tmp_path, data):
    (tmp_path / "config.yaml").write_bytes(data)
    return build_config(read_file(tmp_path / "config.yaml"))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# mine\n\n" + CLEAN.replace("\n", "  \n\n")).encode(),
        CLEAN.replace("learning_rate", "Learning-Rate").replace("rainbow", "Rainbow").encode(),
        CLEAN.replace("0.0003", "3e-4").replace("2000000", "2E6").replace("false", "No").encode(),
        CLEAN.replace("2000000", "2_000_000").encode() + b"actors: auto\nminutes:\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    config = from_bytes(tmp_path, data)
    assert config == from_bytes(tmp_path, CLEAN.encode())
    assert (config.learning_rate, config.steps, config.noisy) == (3e-4, 2_000_000, False)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (b"lerning_rate: 1", "'lerning_rate'; the nearest is 'learning_rate'"),
        (b"STEPS: 5", "line 6: steps is set twice"),
        (b"rainbow:\n  gamma: 1", "line 6: settings are flat"),
        (b"gamma: [", "cannot read"),
        (b"gamma: \xff", "cannot read"),
        (b"gamma: .nan", "gamma"),
        (b"atoms: 2.5", "atoms"),
        (b"#" * 1_000_000, "too large"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        from_bytes(tmp_path, CLEAN.encode() + extra)


def test_minutes_alone_replace_the_presets_steps():
    assert build_config({"algo": "rainbow"}).steps > 0
    assert build_config({"algo": "rainbow", "minutes": 1}).steps is None
    assert build_config({"algo": "rainbow", "minutes": 1, "steps": 9}).steps == 9


def test_the_published_presets_have_the_published_settings():
    paper, apex = (build_config({"algo": "rainbow", "preset": name}) for name in ("paper", "apex"))
    assert (paper.tower, paper.stream_units, paper.hidden_units) == ("nature", 512, 0)
    assert (paper.atoms, paper.atom_spacing, paper.value_range(True)) == (51, "even", (-10, 10))
    assert (paper.n_step, paper.gamma, paper.noise_sigma) == (3, 0.99, 0.5)
    assert (paper.learning_rate, paper.adam_epsilon, paper.final_rate_fraction) == (
        6.25e-5,
        1.5e-4,
        1,
    )
    assert (paper.batch_size, paper.replay_ratio, paper.capacity) == (32, 8, 10**6)
    assert (paper.priority_alpha, paper.priority_beta, paper.final_priority_beta) == (0.5, 0.4, 1)
    assert paper.target_sync_updates * paper.batch_size / paper.replay_ratio == 8_000
    assert paper.warmup_steps == 20_000
    assert (apex.batch_size, apex.replay_ratio, apex.learning_rate) == (512, 1, 1e-4)
    assert (apex.capacity, apex.actor_priorities) == (2e6, True)
    syncs = apex.steps * apex.replay_ratio / apex.batch_size / apex.target_sync_updates
    assert syncs > 900  # the paper's 2,500 updates would leave 39
    assert (apex.priority_alpha, apex.priority_beta, apex.final_priority_beta) == (0.6, 0.4, 0.4)


def test_a_saved_run_does_not_take_a_newer_setting_from_its_preset():
    saved = build_config({"algo": "rainbow"}).model_dump()
    assert saved.pop("pick_from_target_features")
    assert not build_config(completed(saved)).pick_from_target_features


@pytest.mark.parametrize("run", ["run-1-rainbow", "run-2-rainbow", "run-1-a2c"])
@pytest.mark.parametrize("preset", [None, "btr"])
def test_an_old_config_file_keeps_its_own_recipe(run, preset):
    saved = read_file(Path(__file__).parents[1] / "formats" / run / "config.yaml")
    saved["preset"] = "ppo" if preset and "a2c" in run else preset or "quick"
    config = build_config(saved)
    later = {name: value for name, value in config.added_defaults().items() if name not in saved}
    assert "rate_decay_start" in later and config.model_dump(include=set(later)) == later
    assert build_config(saved | {"rate_decay_start": 0.9}).rate_decay_start == 0.9


def test_paths_and_envs_keep_their_case_and_our_words_lose_it():
    given = {"algo": " Styles", "env": "My:Env-v0", "teacher": "/Runs/A", "tower": "Nature"}
    config = build_config(given | {"dataset": "/Data/auto", "actors": "AUTO"})
    assert (config.env, config.teacher, config.dataset) == ("My:Env-v0", "/Runs/A", "/Data/auto")
    assert (config.algo, config.tower, config.actors) == ("styles", "nature", None)

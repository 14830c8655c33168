"""Whole runs whose actors are laid out as for a GPU, but infer on the CPU."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from playfield.cluster.driver.gpu_actors import GpuActors
from playfield.cluster.driver.workers import Workers
from playfield.cluster.run.experiment import Experiment

from tiny import TINY, TINY_A2C


@pytest.mark.parametrize(
    "flags", [(*TINY, "--steps=3000"), (*TINY_A2C, "--rollouts-per-update=2", "--steps=12000")]
)
def test_a_wide_actor_with_two_halves_learns_and_records(cli, monkeypatch, flags):
    plan, on_gpu = Experiment.plan, Workers._on_gpu
    wide = GpuActors(count=1, cores=1, takes_turns=True, width=2)
    monkeypatch.setattr(Experiment, "plan", lambda *args: replace(plan(*args), on_gpu=wide))
    monkeypatch.setattr(Workers, "_on_gpu", lambda *args: replace(on_gpu(*args), device="cpu"))
    quiet = "--inline", "--no-video", "--out=run", "--eval-episodes=20", "--record=data"
    assert cli(*flags, *quiet)[::2] == (0, "")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["score"] >= 0.9
    assert json.loads(cli("inspect", "data", "--json")[1])["episodes"] >= summary["episodes"]

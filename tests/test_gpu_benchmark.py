"""The command that checks a GPU host. Its parts take minutes, so stand-ins run here."""

import json
import subprocess
import sys
import zipfile

import psutil
import pytest

from playfield.benchmarks import gpu, gpu_wheels
from playfield.benchmarks.gpu_parts.bench import Bench
from playfield.benchmarks.gpu_parts.cases import CASES
from playfield.learners.core.registry import ALGORITHMS

from helpers import ROOT

STAND_INS = """
import os, subprocess, sys, time
from playfield.benchmarks.gpu_parts.bench import Bench
import json

bench = Bench(**json.loads(sys.argv[-1]))
bench.check("before", 1, 2)
if bench.part == "wkv":
    os.abort()
if bench.part == "nccl":
    bench.note(str(subprocess.Popen(["sleep", "60"]).pid), is_shown=False)
    time.sleep(60)
if bench.part == "pong":
    bench.target("Score", 3, 18)
"""


def test_every_algorithm_has_a_case_and_a_part():
    with_own_code = {name for name, each in ALGORITHMS.items() if "learner" in vars(type(each))}
    assert with_own_code <= CASES.keys() <= gpu.PARTS.keys()


def test_a_crash_or_a_hang_costs_only_its_own_part(monkeypatch, tmp_path, capsys):
    popen = subprocess.Popen

    def stand_in(command, **options):
        return popen([sys.executable, "-P", "-c", STAND_INS, command[-1]], **options)

    monkeypatch.setattr(subprocess, "Popen", stand_in)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setitem(gpu.PARTS, "nccl", gpu.PARTS["nccl"]._replace(seconds=3))
    monkeypatch.setattr(sys, "argv", ["gpu", "pong", "nccl", "wkv", f"--out={tmp_path}"])
    assert gpu.main() == 1
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {row["part"]: row["ending"] for row in rows if "ending" in row} == {
        "machine": "finished",
        "wkv": "crashed",
        "nccl": "ran out of time",
        "pong": "finished",
    }
    assert sum(row.get("what") == "before" for row in rows) == 4
    table = (tmp_path / "table.txt").read_text()
    assert table.endswith("    Score: 3; at least 18: MISSED\n3 failure(s)\n")
    assert table in capsys.readouterr().out
    (child,) = (int(row["text"]) for row in rows if row.get("text", "").isdigit())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_nan_and_errors_fail_and_a_rehearsal_is_not_held_to_speeds(tmp_path):
    bench = Bench("wkv", "cpu", str(tmp_path))
    bench.check("error", float("nan"), 1)
    with bench.attempt("division"):
        bench.note(str(1 / 0))
    bench.target("speed", 1, 100)
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert list(map(gpu.has_failed, rows)) == [True, True, False]


def test_it_starts_with_nothing_installed_and_names_a_wrong_part():
    command = [sys.executable, "-S", "-E", "-m", "benchmarks.gpu", "wvk"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "there is no part 'wvk'" in done.stderr


def test_rays_wheel_loses_only_what_a_run_does_not_use(tmp_path):
    kept = ["ray/dashboard/head.py", "ray/database.py", "ray-2.dist-info/RECORD"]
    names = ["ray/jars/ray.jar", "ray/data/read.py", *kept]
    with zipfile.ZipFile(tmp_path / "ray.whl", "w") as wheel:
        for name in names:
            wheel.writestr(name, "\n".join(names))
    gpu_wheels.slim_ray(tmp_path / "ray.whl")
    with zipfile.ZipFile(tmp_path / "ray.whl") as wheel:
        assert wheel.namelist() == wheel.read(kept[-1]).decode().split() == kept

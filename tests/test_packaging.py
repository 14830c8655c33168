import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from helpers import ROOT

PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
SOURCES = (".py", ".cpp", ".cu", ".h", ".html")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A clean copy in a repository of its own, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source") / "playfield"
    clutter = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=clutter)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "copy"]):
        subprocess.run([*git, *command], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", source.parent, source], check=True)
    return next(source.parent.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_only_under_playfield(source, wheel):
    files = [path.relative_to(source) for path in source.rglob("*") if path.suffix in SOURCES]
    expected = {
        f"playfield/{f}"
        for f in files
        if f.parts[0] not in ("tests", "benchmarks", "build", "docs")
    }
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == expected


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_trains_outside_the_checkout(source, wheel, tmp_path, origin):
    site = tmp_path / "site"
    requirement = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    env = os.environ | {"PYTHONPATH": str(site), "HOME": str(tmp_path)}
    where = [sys.executable, "-c", "import playfield.replay as r; print(r.__file__)"]
    assert str(site) in subprocess.check_output(where, cwd=tmp_path, env=env, text=True)
    flags = [
        "--algo=rainbow",
        "--env=CartPole-v1",
        "--steps=6000",
        "--eval-episodes=0",
        "--out=run",
    ]
    flags += ["--inline"] if origin == "git" else []
    subprocess.run([site / "bin" / "playfield", *flags], cwd=tmp_path, env=env, check=True)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["updates"] > 0


def test_the_installed_op_builds_and_runs_by_itself(wheel, tmp_path):
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path, wheel], check=True)
    program = """
import sys, torch
from playfield.kernels import native, wkv
assert not {"kernels", "playfield.learners", "ray"} & set(sys.modules)
assert native.kernel_for(torch.device("cpu")) and native.__file__.startswith(sys.argv[1])
zero, v = torch.zeros(1), torch.tensor([[[1.0], [3.0]]])
print(wkv(zero, zero, 0 * v, v)[0].flatten().tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=tmp_path)
    assert json.loads(printed) == [1, 2]


def test_a_clone_of_any_name_runs_its_own_code_and_hides_no_other_module(source, tmp_path):
    clone = shutil.copytree(source, tmp_path / "my-fork.v2")
    (clone / "__init__.py").write_text(
        (clone / "__init__.py").read_text()
        + "\nimport importlib.util as u; print('FOUND', u.find_spec('replay'), __file__)"
    )
    command = [sys.executable, clone / "launch.py", "--help"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f"FOUND None {clone / '__init__.py'}" in printed

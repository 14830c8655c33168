"""The build of torch follows the driver. Both the driver and pip are stand-ins here."""

import ctypes
import json
import subprocess

import pytest
import torch

from playfield.cluster.deploy import install
from playfield.learners.core import device, nvidia
from playfield.learners.core.nvidia import Driver
from playfield.replay.common.errors import InputError

PYPI = {"version": "2.13.0", "requires_dist": ["filelock", "nvidia-cudnn-cu13==9.20.0.48"]}
CPU_ONLY = {"version": "2.13.0+cpu", "requires_dist": ["filelock"]}
MACOS = {"version": "2.13.0"}


def pip_commands(monkeypatch, driver, offered, reaches_index=True):
    commands = []

    def pip(*arguments, capture=False):
        if capture:
            return json.dumps({"install": [{"metadata": offered}]})
        command = " ".join(arguments[3:]).replace(str(install.ROOT), ".")
        commands.append(command.replace(f"--extra-index-url={install.INDEX}", "INDEX"))
        if install.INDEX in command and not reaches_index:
            raise subprocess.CalledProcessError(1, "pip")

    monkeypatch.setattr(install, "_pip", pip)
    install.install(install.suitable_build(driver), ["dev"])
    return commands


@pytest.mark.parametrize(
    ("driver", "offered", "index", "version", "extras"),
    [
        (None, PYPI, "INDEX/cpu ", "2.13.0+cpu", "dev"),
        (None, CPU_ONLY, "", "2.13.0+cpu", "dev"),
        (None, MACOS, "", "2.13.0", "dev"),
        (Driver(13, (9, 0)), PYPI, "", "2.13.0", "dev,nvcc"),
        (Driver(13, (9, 0)), CPU_ONLY, "INDEX/cu130 ", "2.13.0+cu130", "dev,nvcc"),
        (Driver(12, (9, 0)), PYPI, "INDEX/cu126 ", "2.13.0+cu126", "dev"),
        (Driver(13, (7, 0)), PYPI, "INDEX/cu126 ", "2.13.0+cu126", "dev"),
        (Driver(12, (12, 0)), PYPI, "", "2.13.0", "dev,nvcc"),
    ],
)
def test_setup_takes_the_build_that_suits(monkeypatch, driver, offered, index, version, extras):
    assert pip_commands(monkeypatch, driver, offered) == [
        f"{index}torch==={version}",
        f"torch==={version} --editable .[{extras}]",
    ]


def test_without_pytorchs_index_setup_takes_what_there_is_and_says_so(monkeypatch, capsys):
    assert pip_commands(monkeypatch, None, PYPI, reaches_index=False)[1] == "torch===2.13.0"
    assert "2.13.0+cpu could not be installed, so this takes 2.13.0" in capsys.readouterr().err


def test_the_driver_is_asked_for_its_version_and_its_oldest_gpu(monkeypatch, tmp_path):
    source = tmp_path / "driver.c"
    source.write_text("""
        int cuInit(unsigned flags) { return 0; }
        int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int* count) { *count = 2; return 0; }
        int cuDeviceGet(int* gpu, int index) { *gpu = index; return 0; }
        int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
          *value = attribute == 75 ? 9 - gpu : 6 * gpu;
          return 0;
        }""")
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(tmp_path / name)))
    assert nvidia.find_driver() is None
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    assert nvidia.find_driver() == Driver(12, (8, 6))


@pytest.mark.parametrize(
    ("built_for", "driver", "message"),
    [
        ("13.0", Driver(12, (9, 0)), "too old.* driver 580 or later, or delete .venv"),
        ("13.0", Driver(12, (12, 0)), "too old.* driver 580 or later; --device cpu"),
        ("12.6", Driver(11, (8, 0)), "too old.* driver 525 or later; --device cpu"),
        ("13.0", Driver(13, (7, 0)), "has dropped this GPU; delete .venv"),
        ("13.0", Driver(13, None), "shows no GPU"),
        ("13.0", None, "driver is not installed"),
        (None, Driver(13, (9, 0)), "built without CUDA; delete .venv"),
        ("12.6", Driver(13, (9, 0)), "CUDA does not start"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, built_for, driver, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(device, "find_driver", lambda: driver)
    with pytest.raises(InputError, match=message):
        device.set_up("cuda", "auto", 1)

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from playfield.kernels import build, native, wkv
from playfield.kernels.reference import wkv_reference

from helpers import ROOT


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shared home"))
    monkeypatch.setattr(native, "_kernels", {})
    monkeypatch.setattr(native, "_said", set())
    return build.cache_folder()


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "answer.cpp"
    path.write_text('extern "C" int answer() { return 42; }')
    return path


def answer(library):
    return ctypes.CDLL(str(library)).answer()


def test_a_library_is_built_once_and_again_for_any_change(cache, source, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    compiler = build.cpu_compiler()
    first = build.build(compiler, source)
    made = first.stat().st_mtime_ns
    assert build.build(build.cpu_compiler(), source) == first and first.stat().st_mtime_ns == made
    libraries = [first, build.build(compiler, source, ["-DOTHER"])]
    libraries.append(build.build(compiler._replace(identity="another processor"), source))
    (build.SOURCES / "ends.h").write_text("// edited")
    libraries.append(build.build(compiler, source))
    source.write_text(source.read_text().replace("42", "43"))
    libraries.append(build.build(compiler, source))
    assert len(set(libraries)) == 5
    assert [answer(each) for each in libraries] == [42, 42, 42, 42, 43]


def test_the_same_command_on_another_processor_is_another_compiler(tmp_path, monkeypatch):
    wrapper = tmp_path / "cxx"
    wrapper.write_text('#!/bin/sh\nexec c++ "$@" $PROCESSOR')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    here = build.cpu_compiler()
    monkeypatch.setenv(
        "PROCESSOR", "-march=x86-64" if os.uname().machine == "x86_64" else "-mcpu=cortex-a53"
    )
    there = build.cpu_compiler()
    assert here.command == there.command and here.identity != there.identity


def test_concurrent_builders_share_one_file_that_is_never_replaced(cache, source):
    def builder(_):
        library = build.build(compiler, source)
        return library, library.stat().st_ino, answer(library)

    compiler = build.cpu_compiler()
    with ThreadPoolExecutor(6) as pool:
        ((library, _, result),) = set(pool.map(builder, range(6)))
    assert result == 42 and list(cache.iterdir()) == [library.parent]


def test_a_killed_build_neither_blocks_nor_poisons_the_next(cache, source, tmp_path, monkeypatch):
    wrapper = tmp_path / "cxx"
    wrapper.write_text(
        '#!/bin/bash\nif [ -n "$DIE" ] && [[ "$*" == *" -o "* ]]; then\n'
        '  echo half > "${@: -1}"; kill -9 $PPID; exit 1\nfi\nexec c++ "$@"'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    program = "from build import *; import sys; build(cpu_compiler(), Path(sys.argv[1]))"
    killed = subprocess.run(
        [sys.executable, "-c", program, source], cwd=ROOT / "kernels", env=os.environ | {"DIE": "1"}
    )
    assert killed.returncode == -signal.SIGKILL
    (remains,) = cache.iterdir()
    assert answer(build.build(build.cpu_compiler(), source)) == 42
    assert remains.exists()  # for all anyone knows, another node is still building there
    os.utime(remains, (0, time.time() - 2 * 24 * 3600))
    build.build(build.cpu_compiler(), source, ["-DLATER"])
    assert not remains.exists()


@pytest.mark.parametrize(
    ("variable", "value", "mend"),
    [
        ("CXX", "no-such-compiler", "install g++"),
        ("CXX", "c++ -include missing.h", "missing.h: No such file"),
        ("XDG_CACHE_HOME", "relative", "absolute path"),
        ("XDG_CACHE_HOME", os.devnull, "set XDG_CACHE_HOME"),
    ],
)
def test_without_a_build_pytorch_does_it_and_says_so_once(
    cache, monkeypatch, caplog, variable, value, mend
):
    monkeypatch.setenv(variable, value)
    inputs = [torch.rand(shape) for shape in ((3,), (3,), (2, 4, 3), (2, 4, 3))]
    for _ in range(2):
        torch.testing.assert_close(wkv(*inputs), wkv_reference(*inputs), rtol=0, atol=0)
    (record,) = caplog.records
    assert "plain PyTorch" in record.message and mend in record.message


def test_a_missing_nvcc_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(build.BuildError, match="install the CUDA toolkit"):
        build.cuda_compiler((9, 0))


def test_nvidias_wheel_of_nvcc_comes_before_the_systems_but_after_cuda_home(monkeypatch, tmp_path):
    home, wheel, system = (tmp_path / each / "bin/nvcc" for each in ("a", "nvidia/cu13", "b"))
    for nvcc in (home, wheel, system):
        nvcc.parent.mkdir(parents=True)
        nvcc.touch(0o755)
    monkeypatch.setattr("site.getsitepackages", lambda: [tmp_path])
    monkeypatch.setenv("PATH", str(system.parent))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "a"))
    assert build.find_nvcc() == str(home)
    monkeypatch.delenv("CUDA_HOME")
    assert build.find_nvcc() == str(wheel)


def test_python_and_c_agree_on_the_arguments():
    body = re.sub("//.*", "", (build.SOURCES / "problem.h").read_text()).split("struct Problem")[1]
    assert re.findall(r"(\w+)[,;]", body) == [name for name, _ in native.Problem._fields_]
    assert ctypes.sizeof(native.Problem) == 8 * len(native.Problem._fields_)


@pytest.mark.skipif(not build.find_nvcc(), reason="needs nvcc")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_cuda_compiles_with_no_warning_or_spill_and_refuses_an_absent_device(capability):
    compiler = build.cuda_compiler(capability)
    strict = ("-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror")
    compiler = compiler._replace(command=compiler.command + strict)
    library = native.load(compiler, build.SOURCES / "cuda.cu", native.TILE["cuda"])
    library.wkv_check.restype = ctypes.c_char_p
    absent = torch.cuda.device_count() + 100
    error = library.wkv(ctypes.byref(native.Problem(device=absent)))
    assert re.search(b"device|driver", error) and library.wkv_check(absent) == error

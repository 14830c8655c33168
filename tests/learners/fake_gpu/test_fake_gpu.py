import subprocess
import sys
from pathlib import Path

import pytest
import torch

from playfield.kernels import build

HERE = Path(__file__).parent
PROGRAM = """
import ctypes, sys, pytest
ctypes.CDLL(sys.argv.pop(1))
sys.path.insert(0, sys.argv.pop(1))
sys.exit(pytest.main())
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch has the real device type")
def test_learners_workers_and_policies_on_a_fake_gpu():
    root = Path(torch.__file__).parent
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-Wl,--no-as-needed"]
    flags += ["-std=c++20", "-O0", "-lc10", "-ltorch_cpu", f"-DTORCH={torch.__version__}"]
    library = build.build(build.cpu_compiler(), HERE / "device_type.cpp", flags)
    checks = HERE / "check_on_fake_gpu.py"
    command = [sys.executable, "-P", "-c", PROGRAM, library, HERE, checks, "-q", "--tb=short"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

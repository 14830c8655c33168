"""`make setup` installs Playfield with this, on the build of torch that suits the machine.

PyPI has one build of torch, for CUDA 13. It is gigabytes too large for a machine with no GPU, and
does not run on an older driver. PyTorch's own index has the others.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from playfield.learners.core.nvidia import Driver, find_driver

ROOT = Path(__file__).resolve().parents[2]
INDEX = "https://download.pytorch.org/whl"
BUILDS = {"cpu": None, "cu126": 12, "cu130": 13}  # of the pinned torch, with their versions of CUDA
_INSTALL = ("install", "--constraint", str(ROOT / "constraints.txt"))


class Torch(NamedTuple):
    """This is a wheel of torch."""

    version: str
    cuda: int | None  # the major version that it was built for


def suitable_build(driver: Driver | None) -> str:
    """Return the name of the build for a machine with this driver."""
    if driver is None:
        return "cpu"
    return next(name for name, cuda in BUILDS.items() if cuda == driver.suitable_cuda)


def _pip(*arguments: str, capture: bool = False) -> str:
    command = [sys.executable, "-m", "pip", *arguments]
    output = subprocess.PIPE if capture else None
    return subprocess.run(command, check=True, stdout=output, text=True).stdout


def _offered() -> Torch:
    """Return the torch that pip would take from the places that it is set up to use."""
    asking = ("--dry-run", "--quiet", "--no-deps", "--ignore-installed", "--report=-")
    (found,) = json.loads(_pip(*_INSTALL, *asking, "torch", capture=True))["install"]
    version = found["metadata"]["version"]
    clues = " ".join([version, *found["metadata"].get("requires_dist", [])])
    cuda = re.search(r"[-+]cu(\d\d)", clues)
    return Torch(version, int(cuda[1]) if cuda else None)


def install_torch(build: str) -> Torch:
    """Install this build. PyTorch's index is asked only if pip's own places have another."""
    offered = _offered()
    if offered.cuda != BUILDS[build]:
        wanted = Torch(f"{offered.version.partition('+')[0]}+{build}", BUILDS[build])
        try:
            _pip(*_INSTALL, f"--extra-index-url={INDEX}/{build}", f"torch==={wanted.version}")
            return wanted
        except subprocess.CalledProcessError:
            print(
                f"torch {wanted.version} could not be installed, so this takes {offered.version}; "
                "`playfield doctor` says whether that can use a GPU here",
                file=sys.stderr,
            )
    _pip(*_INSTALL, f"torch==={offered.version}")
    return offered


def install(build: str, extras: list[str]) -> None:
    """Install torch and then Playfield, with nvcc if NVIDIA has wheels of it for this torch."""
    torch = install_torch(build)
    requirements = [f"torch==={torch.version}"]  # whose own pins then choose nvcc's version
    if torch.cuda and torch.cuda >= 13:
        extras = [*extras, "nvcc"]
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    _pip(*_INSTALL, *requirements, "--editable", project)


def main() -> int:
    """Install, and return pip's exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--torch", choices=("auto", *BUILDS), default="auto")
    flags = parser.parse_args()
    try:
        install(
            suitable_build(find_driver()) if flags.torch == "auto" else flags.torch, flags.extras
        )
    except subprocess.CalledProcessError as error:  # pip has said why
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main())

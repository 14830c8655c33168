"""Gather the wheels that `benchmarks/gpu.py` needs on a GPU host with no network.

The host is taken to be x86-64 Linux with torch and the common scientific packages, which
docs/gpu.md lists.
"""

import argparse
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = """ale-py annotated-types farama-notifications gymnasium jsonschema
    jsonschema-specifications lz4 pydantic pydantic-core ray referencing rpds-py tensorboardX
    typing-extensions typing-inspection"""
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
MAX_MIB = 60
# Java's jars alone are 31 MiB. Playfield uses none of these.
_UNUSED = ("jars", "dashboard/client", "data", "rllib", "serve", "train", "tune")


def slim_ray(wheel: Path) -> None:
    """Rewrite Ray's wheel without the folders that a run does not use."""
    unused = tuple(f"ray/{folder}/" for folder in _UNUSED)
    slim = wheel.with_suffix(".slim")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(slim, "w") as target:
        for entry in source.infolist():
            if entry.filename.startswith(unused):
                continue
            data = source.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = data.decode().splitlines(keepends=True)
                data = "".join(line for line in lines if not line.startswith(unused)).encode()
            target.writestr(entry, data)
    slim.replace(wheel)


def main() -> int:
    """Download the wheels, and return 1 if they are too large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the host's version [3.12]")
    flags = parser.parse_args()
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={flags.folder}"]
    options += [f"--python-version={flags.python}", f"--constraint={ROOT / 'constraints.txt'}"]
    options += [f"--platform={each}" for each in PLATFORMS]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, *PACKAGES.split()], check=True
    )
    slim_ray(next(flags.folder.glob("ray-*.whl")))
    size = sum(wheel.stat().st_size for wheel in flags.folder.glob("*.whl")) / 2**20
    print(f"{flags.folder} holds {size:.1f} MiB of wheels; the limit is {MAX_MIB}")
    return size > MAX_MIB


if __name__ == "__main__":
    sys.exit(main())

#!/bin/sh
# Installs a C++ compiler and Playfield on one node. `ray up` runs it, and it may be run again.
set -eu
cd "$(dirname "$0")/../.."

missing=
command -v make >/dev/null || missing="$missing make"
command -v c++ >/dev/null || missing="$missing g++"
python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
if [ -n "$missing" ]; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo -n)
    # A new cloud machine is often still installing updates of its own.
    apt="$as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600"
    $apt update && $apt install --yes --no-install-recommends $missing ||
        { echo "Playfield could not install$missing; install them, then run ray up again" >&2; exit 1; }
fi

make setup-node

# Ray's own commands on a node read this file, and must find `ray`.
line="export PATH=\"$PWD/.venv/bin:\$PATH\""
grep -qsxF "$line" ~/.bashrc || echo "$line" >> ~/.bashrc

"""Machines for `ray up`, each with its own network, processes, home, /tmp and /dev/shm.

`make test-cluster` runs this inside namespaces of its own, which have no route out.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT

HOME = "/home/node"
_BOOT = """
set -e
mount --bind {folder}/home /home
mount --bind {wheels} {home}/wheels
for name in passwd hosts; do mount --bind {folder}/$name /etc/$name; done
mount --bind {folder}/tmp /tmp
for hidden in /dev/shm /run {scratch} {checkout}; do
    [ ! -d $hidden ] || mount -t tmpfs none $hidden
done
mkdir /run/sshd
hostname {name}
echo mounted; read linked
ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up
exec /usr/sbin/sshd -D -f /dev/null -h {home}/.ssh/key -oStrictModes=no -oPasswordAuthentication=no
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


class Network:
    def __init__(self, scratch):
        routes = subprocess.check_output(["ip", "route"], text=True)
        assert not routes and len(list(Path("/proc").glob("[0-9]*"))) < 9, "use `make test-cluster`"
        self.scratch, self.key = scratch, scratch / "key"
        for name in ("tmp", "home"):
            (scratch / name).mkdir()
        shell(f"ssh-keygen -q -t ed25519 -N '' -f {self.key}")
        shell("ip link set lo up; ip link add lan type bridge; ip link set lan up")
        shell("ip address add 192.0.2.1/24 dev lan")
        self.env = {name: value for name, value in os.environ.items() if "RAY_" not in name}
        self.env |= {"HOME": str(scratch / "home"), "RAY_USAGE_STATS_ENABLED": "0"}
        self.env["TMPDIR"] = str(scratch / "tmp")

    def ray(self, *args):
        """Runs as on the user's laptop."""
        command = [Path(sys.executable).with_name("ray"), *map(str, args)]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        done = subprocess.run(
            command, cwd=ROOT, env=self.env, stderr=subprocess.STDOUT, timeout=1500, **options
        )
        assert done.returncode == 0, done.stdout[-6000:]
        return done.stdout


class Machine:
    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address
        folder = network.scratch / name
        self.home, self.tmp = folder / "home" / "node", folder / "tmp"
        for each in (self.tmp, self.home / "wheels", self.home / ".ssh", self.home / ".pip"):
            each.mkdir(parents=True)
        shutil.copy(network.key, self.home / ".ssh")
        shutil.copy(f"{network.key}.pub", self.home / ".ssh" / "authorized_keys")
        users = Path("/etc/passwd").read_text()
        (folder / "passwd").write_text(
            re.sub(r"(?m)^root:.*$", f"root:*:0:0::{HOME}:/bin/bash", users)
        )
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (self.home / ".profile").write_text(f"PATH={sys.base_prefix}/bin:$PATH\n. ~/.bashrc\n")
        (self.home / ".bashrc").touch()
        (self.home / ".pip" / "pip.conf").write_text(
            f"[global]\nno-index = true\nfind-links = {HOME}/wheels\n"
        )
        places = {
            "scratch": network.scratch,
            "wheels": network.scratch / "wheels",
            "checkout": ROOT,
        }
        self._boot = _BOOT.format(folder=folder, home=HOME, name=name, address=address, **places)

    def start(self):
        spaces = ("--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc", "--kill-child")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": "/"}
        self.process = subprocess.Popen(["unshare", *spaces, "sh", "-c", self._boot], **pipes)
        assert self.process.stdout.readline() == "mounted\n"
        link = f"to{self.process.pid}"
        shell(f"ip link add {link} type veth peer name eth0 netns {self.process.pid}")
        shell(f"ip link set {link} master lan up")
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        self.run("true")

    def spawn(self, command):
        options = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
        ssh = ["ssh", "-i", self.network.key, *(f"-o{each}" for each in options)]
        ssh += [
            "-oConnectionAttempts=20",
            f"root@{self.address}",
            "bash",
            "-lc",
            shlex.quote(command),
        ]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        return subprocess.Popen(ssh, text=True, **pipes)

    def run(self, command):
        process = self.spawn(command)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == 0, output
        return output

    def titles(self):
        return self.run("ps -e -o args").lower()

    def pull_the_plug(self):
        self.process.kill()
        self.process.wait()

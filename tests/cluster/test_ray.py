"""Whole runs on real Ray, as subprocesses."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from playfield.cluster.run.folder import RunFolder
from playfield.replay.datasets.dataset import DatasetFolder

from helpers import ROOT, read_dataset
from tiny import TINY, TINY_A2C, TINY_CURIOSITY

ENDLESS = (*TINY, "--steps=1e9", "--log-every-seconds=0.2", "--eval-episodes=2", "--out=run")


class Host:
    """A folder and a HOME to run commands in. Their processes are known by a mark."""

    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.run = RunFolder(folder / "run")
        (folder / "faults").mkdir()
        shutil.copy(ROOT / "tests" / "fixtures.py", folder)
        (folder / "replay.py").write_text("raise SystemExit('a user file hid our package')")
        self.env = {name: value for name, value in os.environ.items() if "RAY_" not in name}
        self.env |= {"MARK": self.mark, "HOME": str(folder), "FAULTS": str(folder / "faults")}
        # Ray's sockets need a short path, and this machine's own Ray must not be joined.
        self.temp = Path(tempfile.mkdtemp(dir="/tmp"))
        self.env["RAY_TMPDIR"] = str(self.temp)

    def start(self, *args, program=(sys.executable, ROOT / "launch.py")):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.folder, "env": self.env, "start_new_session": True, "text": True}
        return subprocess.Popen([*program, *args], **pipes, **options)

    def until(self, condition, process=None):
        deadline = time.monotonic() + 180
        while not condition():
            assert process is None or process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def latest(self, name):
        rows = self.run.metrics() if self.run.metrics_file.exists() else []
        return max((row.get(name, 0) for row in rows), default=0)

    def summary(self):
        return json.loads((self.run.path / "summary.json").read_text())

    def processes(self, title=""):
        """Ray's workers overwrite their environment with a title, so descendants count too."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("MARK") == self.mark:
                    found |= {process, *process.children(recursive=True)}
        for process in list(found) if title else ():
            found.remove(process)
            with suppress(psutil.Error):
                if title.lower() in " ".join(process.cmdline()).lower():
                    found.add(process)
        return list(found)

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.temp, ignore_errors=True)


@pytest.fixture
def host(tmp_path):
    yield (host := Host(tmp_path))
    host.kill_all()


def gone(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(ended, processes))


def test_learns_through_lost_actors_and_a_lost_shard_saves_on_ctrl_c_and_resumes(host):
    flags = ("--env=fixtures:Faulty-v0", "--actors=2", "--shards=2", "--stall-seconds=10")
    driver = host.start(*ENDLESS, *flags)
    host.until(lambda: host.latest("updates") > 100, driver)
    for count, fault in enumerate(("die", "hang"), 1):
        (host.folder / "faults" / fault).touch()
        host.until(lambda count=count: host.latest("actor_restarts") == count, driver)
    host.processes("ray::Shard")[0].kill()
    host.until(lambda: host.latest("shard_restarts") == 1, driver)
    started = host.processes()
    os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
    stdout, stderr = driver.communicate(timeout=120)
    assert (driver.returncode, stderr) == (130, "")
    assert len(started) > 8 and gone(started) and not host.processes()
    assert "launch.py resume run" in stdout
    saved = host.run.checkpoint().manifest.counters
    assert (host.summary()["status"], saved.actor_restarts) == ("interrupted", 2)

    resumed = host.start("resume", "run", f"--steps={saved.env_steps + 4000}")
    assert (resumed.communicate(timeout=180)[1], resumed.returncode) == ("", 0)
    summary = host.summary()
    assert (summary["status"], summary["score"]) == ("finished", 1)
    assert summary["updates"] == (summary["env_steps"] - 300 - saved.refill_steps) * 4 // 32
    assert host.latest("replay_items") > 2000
    assert not list(host.temp.glob("ray/session_*"))


def test_a_paused_job_goes_on_and_one_that_is_signalled_whole_is_saved(host):
    def send(number):
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    driver = host.start(*ENDLESS, "--env=CartPole-v1", "--stall-seconds=6", "--record=games")
    host.until(lambda: host.latest("updates") > 0, driver)
    everyone = host.processes()
    send(signal.SIGSTOP)
    time.sleep(7)
    updates = host.latest("updates")
    send(signal.SIGCONT)
    host.until(lambda: host.latest("updates") > updates + 100, driver)
    send(signal.SIGUSR1)  # as a scheduler does, first as a warning
    send(signal.SIGTERM)
    assert driver.communicate(timeout=120)[1] == "" and driver.returncode in (138, 143)
    saved = host.run.checkpoint().manifest.counters
    assert saved.updates > updates and saved.actor_restarts == saved.shard_restarts == 0
    entries = [
        each for part in DatasetFolder(host.folder / "games").index().values() for each in part
    ]
    assert sum(each.steps for each in entries) >= saved.env_steps


def test_pong_with_the_dashboard_and_sigterm(host):
    driver = host.start(*ENDLESS, "--env=PongNoFrameskip-v4")
    host.until(lambda: host.latest("updates") > 0, driver)
    url = next(line for line in driver.stdout if line.startswith("Dashboard")).split()[1]
    command = next(driver.stdout).partition(": ")[2]
    token = subprocess.check_output(command, shell=True, env=host.env, text=True).strip()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(f"{url}/api/v0/actors")
    login = urllib.request.Request(
        f"{url}/api/v0/actors", None, {"Authorization": f"Bearer {token}"}
    )
    actors = json.load(opener.open(login))["data"]["result"]["result"]
    names = {"actor-0.0", "shard-0.0", "learner-0.0", "evaluator-0.0"}
    assert {each["name"] for each in actors} == names

    started = host.processes()
    driver.stdout.close()  # the reader of a pipe usually gets the signal too
    os.killpg(driver.pid, signal.SIGTERM)
    assert (driver.wait(120), driver.stderr.read()) == (143, "")
    assert gone(started)
    host.run.checkpoint().verify()


def test_a2c_on_two_learners_learns_and_records_through_a_lost_actor_and_learner(host):
    flags = ("--env=fixtures:Faulty-v0", "--actors=2", "--log-every-seconds=0.2", "--out=run")
    flags += ("--learners=2", "--save-every-minutes=0.03")
    (slow := host.folder / "faults" / "slow").touch()  # or a fast machine ends before the faults
    driver = host.start(
        *TINY_A2C, *flags, "--steps=8000", "--eval-greedy", "--no-video", "--record=during"
    )
    host.until(lambda: host.latest("updates") > 0, driver)
    (host.folder / "faults" / "die").touch()
    host.until(lambda: host.latest("actor_restarts") and host.run.checkpoint_names(), driver)
    host.processes("ray::Learner")[1].kill()
    slow.unlink()
    assert (driver.communicate(timeout=180)[1], driver.returncode) == ("", 0)
    assert [host.summary()[each] for each in ("actor_restarts", "learner_restarts", "score")] == [
        1
    ] * 3
    points = [row["eval_env_steps"] for row in host.run.metrics() if row.get("eval_episodes") == 1]
    assert points == list(range(0, 8000, 800))
    assert len(list(host.run.scores())) == host.summary()["episodes"]
    index = DatasetFolder(host.folder / "during").index()
    assert sum(map(len, index.values())) >= host.summary()["episodes"] > 200

    recorder = host.start("record", "run", "--out=after", "--episodes=7", "--actors=2")
    assert "on 2 actor(s)" in recorder.communicate(timeout=180)[0] and recorder.returncode == 0
    assert [sum(rewards) for _, _, rewards, _ in read_dataset(host.folder / "after")] == [1] * 7
    host.until(lambda: gone(host.processes()))


def test_curiosity_on_two_learners_goes_round_its_phases_through_a_lost_actor(host):
    flags = ("--actors=2", "--learners=2", "--log-every-seconds=0.1", "--model-updates=30")
    driver = host.start(*TINY_CURIOSITY, *flags, "--steps=4000", "--no-video", "--out=run")
    host.until(lambda: host.latest("intrinsic_return"), driver)
    host.processes("ray::Actor")[0].kill()
    assert (driver.communicate(timeout=180)[1], driver.returncode) == ("", 0)
    assert (host.summary()["actor_restarts"], host.latest("round")) == (1, 2)
    assert host.summary()["score"] < 1  # a third of 5.5 at random
    assert 200 <= len(read_dataset(host.run.path / "dataset")) < 380


def test_ctrl_c_while_ray_starts_leaves_nothing(host):
    driver = host.start(*ENDLESS)
    host.until(lambda: host.processes("gcs_server"), driver)
    os.killpg(driver.pid, signal.SIGINT)
    assert (driver.communicate(timeout=60)[1], driver.returncode) == ("Stopped.\n", 130)
    assert not host.processes() and not host.run.path.exists()


def test_joins_a_cluster_and_leaves_it_running(host):
    serve = (
        "import sys\n"
        "from playfield.cluster.backends.embedded import embedded_ray\n"
        "with embedded_ray() as own: print(own.address, flush=True); sys.stdin.read()"
    )
    cluster = host.start("-c", serve, program=[sys.executable])
    address = cluster.stdout.readline().strip()
    host.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    driver = host.start(*ENDLESS, "--address", address, "--actors=4000")
    _, stderr = driver.communicate(timeout=180)
    assert (driver.returncode, stderr.count("\n")) == (2, 1) and "more CPUs" in stderr
    assert not host.run.path.exists()

    driver = host.start(*ENDLESS, "--address", address, "--env=fixtures:Faulty-v0")
    host.until(lambda: host.latest("updates") > 0, driver)
    (host.folder / "faults" / "raise").touch()
    _, stderr = driver.communicate(timeout=180)
    assert (driver.returncode, stderr.count("\n")) == (1, 1) and "the simulator broke" in stderr
    assert host.run.checkpoint().manifest.counters.updates > 0
    assert "Traceback" in (host.run.path / "error.log").read_text()
    shutil.rmtree(host.run.path)

    host.until(lambda: not host.processes("ray::Actor") + host.processes("ray::Learner"))
    driver = host.start(*ENDLESS, "--address", address, "--steps=12000")
    host.until(lambda: host.processes("ray::Evaluator"), driver)
    host.processes("ray::Evaluator")[0].kill()  # the final evaluation gets another
    assert (driver.communicate(timeout=180)[1], driver.returncode) == ("", 0)
    assert host.summary()["evaluation"]["mean"] == 1
    assert host.processes("gcs_server")
    cluster.communicate(timeout=60)


SEES_GPUS = """
import os
from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.embedded import embedded_ray
from playfield.cluster.backends.ray_backend import connect
from playfield.replay.common.handle import Worker

class Seer(Worker):
    def seen(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

with embedded_ray() as own, connect(own.address, embedded=True) as backend:
    claims = [Resources(gpus=1, sees_all_gpus=each) for each in (False, True, True)]
    seers = [backend.spawn(f"seer-{n}", Seer, claim) for n, claim in enumerate(claims)]
    print(*(seer.call(Seer.seen).result() for seer in seers))
"""


def test_one_of_several_learners_sees_its_nodes_gpus_with_its_own_first(host):
    host.env |= {"CUDA_VISIBLE_DEVICES": "4,5,7", "RAY_OVERRIDE_RESOURCES": '{"GPU": 3}'}
    stdout, stderr = host.start("-c", SEES_GPUS, program=[sys.executable]).communicate(timeout=120)
    alone, *peers = seen = [each.split(",") for each in stdout.split()]
    assert sorted(own for own, *_ in seen) == ["4", "5", "7"], stderr
    assert len(alone) == 1 and [sorted(each) for each in peers] == [["4", "5", "7"]] * 2


# A host with a LAN address and no route out. The kernel counts each attempt to leave it.
ISOLATE = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, SIOCSIFADDR = 0x8914, 0x8916
control = socket.socket()
fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", 0x49))
lan = socket.inet_aton("192.0.2.7")
fcntl.ioctl(control, SIOCSIFADDR, struct.pack("16sH2x4s8x", b"lo:1", socket.AF_INET, lan))
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def doom(tmp_path_factory):
    """One run for the next two tests, since starting it takes most of their time."""
    host = Host(tmp_path_factory.mktemp("doom"))
    isolated = (
        shutil.which("unshare") and not subprocess.run(["unshare", "--net", "true"]).returncode
    )
    program = ("unshare", "--net", sys.executable, "-c", ISOLATE) if isolated else ()
    program += (sys.executable, ROOT / "launch.py")
    # The engines of an evaluation come and go, and the tests count them.
    flags = "--env=doom/basic", "--learners=2", "--actors=1", "--eval-every-steps=0"
    driver = host.start(*ENDLESS, *flags, program=program)
    try:
        assert any(line.startswith("Dashboard") for line in driver.stdout)  # which starts last
        since = host.latest("seconds")
        host.until(lambda: host.latest("updates") and host.latest("seconds") > since + 2, driver)
        yield host, driver, isolated
    finally:
        host.kill_all()


def test_listens_on_loopback_only_and_contacts_no_one(doom):
    _, driver, isolated = doom
    if not isolated:
        pytest.skip("needs the right to make a network namespace")
    net = Path(f"/proc/{driver.pid}/net")
    assert "192.0.2.7" in (net / "fib_trie").read_text()

    listeners = []
    for table in ("tcp", "tcp6"):
        for _, local, _, state, *_ in map(str.split, (net / table).read_text().splitlines()[1:]):
            if state == "0A":
                raw = bytes.fromhex(local.partition(":")[0])
                words = [raw[start : start + 4][::-1] for start in range(0, len(raw), 4)]
                address = ipaddress.ip_address(b"".join(words))
                listeners.append(getattr(address, "ipv4_mapped", None) or address)
    assert len(listeners) > 8 and all(address.is_loopback for address in listeners), listeners

    names, values = map(str.split, (net / "snmp").read_text().splitlines()[:2])
    assert dict(zip(names, values, strict=True))["OutNoRoutes"] == "0"


def test_a_killed_driver_leaves_no_process_and_no_file_of_an_engine(doom):
    host, driver, _ = doom
    started = host.processes()
    folders = [Path(engine.cwd()) for engine in host.processes("viz_instance_id")]
    shared = {
        Path(mapped.path.removesuffix(" (deleted)"))
        for engine in host.processes("viz_instance_id")
        for mapped in engine.memory_maps()
        if mapped.path.startswith("/dev/shm")
    }
    driver.kill()
    host.until(lambda: gone(started))
    assert (len(folders), len(shared)) == (4, 12) and not any(map(Path.exists, [*folders, *shared]))
    assert len(started) > 8 and not host.processes()


def test_a_tower_and_a_loss_reach_the_workers_whatever_else_the_folder_holds(host):
    for example in (ROOT / "docs" / "examples").glob("*.py"):
        shutil.copy(example, host.folder)
    for name in ("actors.py", "kernels.py"):
        shutil.copy(host.folder / "replay.py", host.folder / name)
    plugins = "--algo=my_loss:ConservativeRainbow", "--tower=my_tower:BatchNormTower"
    driver = host.start(*ENDLESS, *plugins, "--env=hexagon", "--no-video")
    host.until(lambda: host.latest("updates") > 0, driver)
    for name in ("my_loss.py", "my_tower.py"):  # as on a node that never had them
        (host.folder / name).unlink()
    host.processes("ray::Actor")[0].kill()
    host.until(lambda: host.latest("actor_restarts"), driver)
    steps = host.latest("env_steps")
    host.until(lambda: host.latest("env_steps") > steps + 1000, driver)
    driver.terminate()
    assert (driver.communicate(timeout=60)[1], driver.returncode) == ("", 143)
    assert host.summary()["actor_restarts"] == 1
    assert any("running_mean" in name for name in host.run.checkpoint().read("weights"))


def test_a_script_trains_its_own_classes_on_our_ray_and_then_on_its_own(host):
    shutil.copy(ROOT / "docs" / "examples" / "pqn.py", host.folder)
    (host.folder / "script.py").write_text("""
import logging, os, signal, threading
import cv2, pygame, ray, tensorboardX, playfield
from playfield.cluster.backends.embedded import embedded_ray
import pqn

class Mine(pqn.PQN):
    class Config(pqn.PQNConfig):
        note: str = "from the script"

def train(out, **more):
    settings = dict(env="fixtures:Cue-v0", rollout_steps=4, minibatches=2, learning_rate=3e-3)
    run = playfield.train(Mine, **settings, steps=8000, video=False, out=out, **more)
    assert run.summary["score"] == 1, run.summary

def state():
    return dict(os.environ), list(map(signal.getsignal, signal.Signals)), os.getcwd()

playfield.train(Mine, env="CartPole-v1", steps=1, inline=True, video=False)  # imports the rest
before = state()
thread = threading.Thread(target=train, args=["first"])
thread.start()
thread.join()
assert state() == before and not ray.is_initialized()

with embedded_ray() as (address, _):
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(address, logging_level=logging.ERROR)
    train("second")
    assert ray.is_initialized() and ray.get(ray.put(1)) == 1
    ray.shutdown()
print("done")
""")
    script = host.start("script.py", program=[sys.executable])
    stdout, stderr = script.communicate(timeout=400)
    assert (stdout.splitlines()[-1:], stderr, script.returncode) == (["done"], "", 0)

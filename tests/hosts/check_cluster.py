"""`make test-cluster`: the shipped cluster.yaml on two machines. The tests run in order."""

import json
import os
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from playfield.cluster.run.folder import RunFolder
from playfield.replay.datasets.dataset import DatasetFolder, Selection

from helpers import ROOT
from hosts.hosts import Machine, Network

LAUNCH = "cd ~/playfield && exec python launch.py"
QUICKLY = "--actors=2 --log-every-seconds=1 --eval-episodes=2 --no-video --learner-threads=1"


@pytest.fixture(scope="module")
def lab():
    network = Network(Path(os.environ["HOSTS_FOLDER"]))
    head, worker = Machine(network, "head", "192.0.2.10"), Machine(network, "worker", "192.0.2.11")
    head.start()
    worker.start()
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(network.key)}
    (file := network.scratch / "cluster.yaml").write_text(yaml.safe_dump(config))
    network.ray("up", "--yes", file)
    return SimpleNamespace(network=network, head=head, worker=worker, file=file)


def until(condition, process=None, seconds=400):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(1)
    return value


def folder(lab, name):
    return RunFolder(lab.head.home / "playfield" / "runs" / name)


def latest(run, name):
    rows = run.metrics() if run.metrics_file.exists() else []
    return [0, *(row[name] for row in rows if name in row)][-1]


def logs(machine):
    paths = (machine.tmp / "ray").glob("session_2*/logs/worker-*.err")
    return "".join(path.read_text() for path in paths)


def summary(run):
    return json.loads((run.path / "summary.json").read_text())


def test_a_job_waits_for_the_worker_then_trains_and_records_on_both_machines(lab):
    flags = "--algo rainbow --env CartPole-v1 --steps 40000 --out runs/pole --record data/pole"
    job = f'ray job submit -- sh -c "cd ~/playfield && python launch.py {flags} {QUICKLY}"'
    output = lab.network.ray("exec", lab.file, job)
    assert "2 node(s)" in output and "Finished at" in output, output
    assert summary(folder(lab, "pole"))["score"] > 100
    assert " x collect in " in logs(lab.head) and " x collect in " in logs(lab.worker)
    assert not (lab.worker.home / "playfield" / "data").exists()
    episodes, _ = DatasetFolder(lab.head.home / "playfield" / "data" / "pole").split(Selection())
    assert len(episodes) >= summary(folder(lab, "pole"))["episodes"] > 100


def test_doctor_finds_both_machines_sound(lab):
    output = lab.head.run(f"{LAUNCH} doctor")
    assert output.count("WKV: built and right") == 2 and "No problems" in output


def test_learners_on_both_machines_share_a_dataset_that_only_the_head_has(lab):
    flags = "--dataset data/pole --learners 2 --steps 400 --out runs/dt"
    process = lab.head.spawn(f"{LAUNCH} --algo dt-rwkv {flags} {QUICKLY}")
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert "learner-1.0 ready" in logs(lab.worker) and "learner-1.0" not in logs(lab.head)
    assert summary(folder(lab, "dt"))["held_out_loss"] < 0.65


def test_plug_ins_that_only_the_head_has_reach_the_worker(lab):
    lab.head.run(
        "mkdir ~/mine && cp ~/playfield/docs/examples/*.py ~/mine && touch ~/mine/replay.py"
    )
    (lab.head.home / "mine" / "my_wrapper.py").write_text(
        "import gymnasium\n"
        "def doubled(env):\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)\n"
    )
    flags = "--algo my_loss:ConservativeRainbow --tower my_tower:BatchNormTower --env hexagon"
    flags += " --wrapper my_wrapper:doubled --learners 2 --steps 8000 --out ~/playfield/runs/mine"
    before = logs(lab.worker).count(" x train in ")
    process = lab.head.spawn(f"cd ~/mine && python ~/playfield/launch.py {flags} {QUICKLY}")
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert logs(lab.worker).count(" x train in ") > before
    assert not (lab.worker.home / "mine").exists() and summary(folder(lab, "mine"))["updates"] > 0


def ask_prometheus(lab, query):
    url = f"http://{lab.head.address}:9090/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    with suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(opener.open(url))["data"]["result"]


def test_fine_tuning_is_monitored_outlives_the_worker_and_takes_it_back(lab):
    lab.head.spawn(
        "cp ~/playfield/cluster/deploy/prometheus.yml ~/.ray/ && "
        "prometheus --config.file ~/.ray/prometheus.yml "
        "--storage.tsdb.path /tmp/prometheus 2>/dev/null"
    )
    flags = (
        "--finetune runs/dt --steps 1e9 --replay-ratio 2 --save-every-minutes 0.3 --out runs/more"
    )
    process = lab.head.spawn(f"{LAUNCH} --algo dt-rwkv {flags} {QUICKLY}")
    run = folder(lab, "more")
    until(lambda: latest(run, "replay_items"), process)
    assert "ray::actor" in lab.head.titles() and "ray::actor" in lab.worker.titles()
    for panel in json.loads((ROOT / "cluster/deploy/grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$run", "more")
            until(lambda query=query: ask_prometheus(lab, query), process, seconds=120)

    lab.worker.pull_the_plug()
    until(lambda: latest(run, "actor_restarts"), process)
    steps = latest(run, "env_steps")
    until(lambda: latest(run, "env_steps") > steps + 5000, process)
    assert latest(run, "learner_restarts") == 0

    lab.worker.start()  # Ray's autoscaler sets it up again
    until(lambda: latest(run, "actors") == 2, process)
    lab.head.run("pkill -TERM -f '^python launch.py'")
    output = process.communicate(timeout=200)[0]
    assert "Interrupted at" in output, output
    run.checkpoint().verify()


def test_ray_down_ends_the_cluster(lab):
    lab.network.ray("down", "--yes", lab.file)
    until(lambda: "gcs_server" not in lab.head.titles(), seconds=60)
    until(lambda: "raylet/raylet" not in lab.worker.titles(), seconds=200)

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from playfield.cluster.backends.backend import Resources
from playfield.cluster.backends.connection import cluster_address, expected_nodes, wait_for_nodes
from playfield.cluster.tasks import doctor
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import build_config
from playfield.replay.common.errors import InputError

from helpers import ROOT


@pytest.mark.parametrize(("file", "nodes"), [("cluster.yaml", 3), ("cluster/deploy/aws.yaml", 2)])
def test_valid_under_rays_schema_and_its_head_knows_whom_to_expect(
    file, nodes, tmp_path, monkeypatch
):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / file).read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {folder for package in packages for folder in package.split(".")}
    assert not folders & set(config["rsync_exclude"])  # which rsync leaves out at any depth
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expected_nodes() == 1
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    assert expected_nodes() == nodes


def test_a_node_of_a_cluster_joins_it_unless_told_otherwise(tmp_path, monkeypatch):
    def address(**settings):
        return cluster_address(build_config({"algo": "a2c"} | settings))

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert (address(), address(address="a:1")) == (None, "a:1")
    (tmp_path / "ray").mkdir()
    Path(tmp_path, "ray", "ray_current_cluster").write_text("192.0.2.10:6379")
    assert address() == address(address="auto") == address(nodes=2) == "192.0.2.10:6379"
    assert address(address="local") is address(inline=True) is None


def test_nodes_are_waited_for_but_not_for_ever(monkeypatch):
    class Growing:
        count = 0

        def nodes(self):
            self.count += 1
            return [Resources()] * self.count

    monkeypatch.setattr("time.sleep", lambda _: None)
    wait_for_nodes(backend := Growing(), 3, 1, Terminal())
    assert backend.count == 3
    with pytest.raises(InputError, match=r"only 1 of 3 nodes .* --nodes 1"):
        wait_for_nodes(Growing(), 3, 0, Terminal())


def test_doctor_gives_the_mend_for_each_problem(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    code, stdout, _ = cli("doctor", "--address=local")
    assert (code, stdout.count("  ok  "), stdout.count("to fix")) == (1, 5, 1)
    assert "PROBLEM WKV: there is no C++ compiler `no-such-compiler`; install g++" in stdout


def test_doctor_finds_a_node_with_other_versions():
    texts = {"a": "ray 2, torch 2", "b": "ray 2, torch 3", "c": "ray 2, torch 2"}
    doctor.compare_versions(found := {n: [doctor.Finding("versions", t)] for n, t in texts.items()})
    assert [bool(own[0].fix) for own in found.values()] == [False, True, False]
    assert found["b"][0].fix.endswith("the first node has torch 2")

import yaml

from fixtures import ROOT


def test_valid_under_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert config["max_workers"] == len(config["provider"]["worker_ips"])

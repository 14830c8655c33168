"""`--print-config` shows the settings that a command would run with, as a file for `--config`."""

from collections.abc import Mapping, Sequence
from typing import Any

from playfield.cluster.backends.connection import cluster_address, open_backend
from playfield.cluster.run.experiment import examine
from playfield.cluster.run.folder import config_text
from playfield.cluster.run.resolve import default_preset, resolve_config
from playfield.cluster.terminal import Terminal


def print_config(settings: Mapping[str, Any], envs: Sequence[str], seeds: Sequence[str]) -> None:
    """Print one YAML document for each run. No folder is made, and no worker is started."""
    first = resolve_config(settings)
    preset = "quick"
    if "preset" not in settings and cluster_address(first):
        # The preset depends on the cluster's GPUs.
        with open_backend(first, Terminal(quiet=True)) as backend:
            preset = default_preset(first, backend)
    documents = []
    for env in envs or [first.env]:
        own = {**settings, "env": env} if len(envs) > 1 else dict(settings)
        # In a grid, a setting may be meant for only some of the envs.
        experiment = examine(resolve_config(own, preset), own if len(envs) <= 1 else ())
        experiment.phases()
        for seed in seeds or [str(first.seed)]:
            checked = resolve_config(own | {"seed": seed}, preset).seed
            documents.append(config_text(experiment.config.model_copy(update={"seed": checked})))
    print("---\n".join(documents), end="")

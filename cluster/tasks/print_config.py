"""`--print-config` shows the settings that a command would run with, as a file for `--config`."""

from collections.abc import Mapping
from typing import Any

from playfield.cluster.backends.connection import cluster_address, open_backend
from playfield.cluster.grid.axes import combinations, seeds_of
from playfield.cluster.grid.variants import Examiner, shared_preset
from playfield.cluster.run.folder import config_text
from playfield.cluster.terminal import Terminal


def print_config(settings: Mapping[str, Any]) -> None:
    """Print one YAML document for each run. No folder is made, and no worker is started."""
    found = combinations(settings)
    seeds = seeds_of(settings, found[0])
    terminal = Terminal(quiet=True)
    preset = "quick"
    if "preset" not in settings and cluster_address(found[0].config):
        # The preset depends on the cluster's GPUs.
        with open_backend(found[0].config, terminal) as backend:
            preset = shared_preset(found, backend)
    examiner = Examiner(terminal)
    variants = examiner.variants([examiner.pin(each, preset) for each in found])
    configs = [each.experiment.config for each in variants]
    runs = (config.model_copy(update={"seed": seed}) for config in configs for seed in seeds)
    print("---\n".join(map(config_text, runs)), end="")

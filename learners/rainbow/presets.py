"""These are the presets of Rainbow and of DQN."""

from typing import Any

_NATURE: dict[str, Any] = {
    "tower": "nature",
    "center_inputs": False,
    "hidden_units": 0,
    "stream_units": 512,
    "n_step": 3,
    "gamma": 0.99,
    "adam_epsilon": 1.5e-4,
    "final_rate_fraction": 1,
    "steps": 50_000_000,
}

# A high rate with a strong weight decay generalises best from few steps.
_QUICK: dict[str, Any] = {
    "steps": 500_000,
    "tower": "compact",
    "pick_from_target_features": True,
    "munchausen": 0.9,
    "n_step": 5,
    "gamma": 0.99,
    "noise_sigma": 0.15,
    "noisy_targets": False,
    "capacity": 300_000,
    "replay_ratio": 3,
    "batch_size": 64,
    "learning_rate": 2e-3,
    "rate_decay_start": 0.25,
    "weight_decay": 0.3,
    "target_sync_updates": 64,
    "save_every_minutes": 3,
    "eval_episodes": 5,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": _QUICK,
    "standard": _QUICK
    | {
        "steps": 2_500_000,
        "capacity": 1_000_000,
        "learning_rate": 1e-3,
        "weight_decay": 0.15,
        "target_sync_updates": 128,
        "save_every_minutes": 10,
        "eval_episodes": 10,
    },
    "cluster": {
        "steps": 10_000_000,
        "tower": "nature",
        "hidden_units": 512,
        "atoms": 51,
        "munchausen": 0.9,
        "n_step": 5,
        "gamma": 0.99,
        "capacity": 1_000_000,
        "warmup_steps": 50_000,
        "batch_size": 256,
        "learning_rate": 5e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 10,
        "target_sync_updates": 500,
        "save_every_minutes": 10,
    },
    "paper": _NATURE
    | {
        "atoms": 51,
        "atom_spacing": "even",
        "noise_sigma": 0.5,
        "capacity": 1_000_000,
        "warmup_steps": 20_000,
        "replay_ratio": 8,
        "batch_size": 32,
        "learning_rate": 6.25e-5,
        "target_sync_updates": 2_000,  # 8,000 steps
    },
    "apex": _NATURE
    | {
        "noisy": False,
        "distributional": False,
        "actor_priorities": True,
        "capacity": 2_000_000,
        "warmup_steps": 50_000,
        "replay_ratio": 1,
        "priority_alpha": 0.6,
        "final_priority_beta": 0.4,
        "batch_size": 512,
        "learning_rate": 1e-4,
        "max_grad_norm": 40,
        "target_sync_updates": 100,  # the paper's 2,500 suit its runs, which are 100 times as long
        "publish_every_updates": 16,
    },
    "btr": _NATURE
    | {
        "tower": "impala",
        "life_loss_ends_return": False,
        "double": False,
        "quantiles": 8,
        "munchausen": 0.9,
        "gamma": 0.997,
        "noise_sigma": 0.5,
        "epsilon": 0.01,
        "epsilon_decay_fraction": 0.04,  # 2M steps
        "capacity": 2**20,
        "warmup_steps": 200_000,
        "priority_alpha": 0.2,
        "priority_beta": 0.45,
        "final_priority_beta": 0.45,
        "replay_ratio": 4,  # an update every 64 steps
        "batch_size": 256,
        "learning_rate": 1e-4,
        "adam_epsilon": 0.005 / 256,
        "max_grad_norm": 10,
        "target_sync_updates": 500,
    },
    "reference": _NATURE
    | {
        "env": "hexagon",
        "steps": 5_000_000,
        "tower": "hexagon",
        "hidden_units": 512,
        "layer_norm": False,
        "stream_units": 256,
        "atoms": 21,
        "atom_spacing": "even",
        "value_min": -1,
        "value_max": 0,
        "noise_sigma": 0.5,
        "capacity": 500_000,
        "warmup_steps": 50_000,
        "priority_alpha": 0.6,
        "priority_beta_steps": 4_000_000,
        "batch_size": 48,
        "replay_ratio": 12,  # an update every 4 steps
        "learning_rate": 1.25e-4,
        "rate_decay_per_sync": 0.985,
        "final_rate_fraction": 0.1,
        "target_sync_updates": 4_000,  # 16,000 steps
        "recent_games": 100,
    },
}

_NO_PARTS: dict[str, Any] = {
    "double": False,
    "dueling": False,
    "noisy": False,
    "distributional": False,
    "prioritized": False,
    "n_step": 1,
    "munchausen": 0,
    "gamma": 0.99,
    "epsilon": 0.01,
    "epsilon_decay_fraction": 0.1,
}

DQN_PRESETS: dict[str, dict[str, Any]] = {
    "quick": _QUICK | _NO_PARTS,
    "cluster": PRESETS["cluster"] | _NO_PARTS,
    "paper": _NATURE
    | _NO_PARTS
    | {
        "epsilon": 0.1,
        "epsilon_decay_fraction": 0.02,  # 1M steps
        "eval_epsilon": 0.05,
        "capacity": 1_000_000,
        "warmup_steps": 50_000,
        "replay_ratio": 8,
        "batch_size": 32,
        "learning_rate": 6.25e-5,
        "target_sync_updates": 10_000,
    },
}

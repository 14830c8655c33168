"""Playing: environments, rollouts, evaluation and video."""

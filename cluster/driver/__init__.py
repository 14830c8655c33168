"""The driver places the workers, hands out their work and saves the run."""

"""Actors play envs: for training, for evaluation, for datasets and for video."""

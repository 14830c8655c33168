"""Datasets are imported, exported and inspected here, with the envs that they belong to."""

"""A run's settings are declared in sections, and built from presets, files and flags."""

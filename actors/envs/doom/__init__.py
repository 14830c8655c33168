"""A ViZDoom scenario is checked and configured, runs in an engine, and is played as an env."""

"""A run is a folder, with settings that are resolved before it starts."""

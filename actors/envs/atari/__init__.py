"""Atari games are played under one protocol, on ALE's vector env or one at a time."""

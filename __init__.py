"""Playfield trains game-playing agents from pixels, on Ray."""

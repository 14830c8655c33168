"""Algorithms, one folder each, and what they share. Importing a config never imports torch."""

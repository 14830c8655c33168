"""Each algorithm has a folder here, beside what they share. No config imports torch."""

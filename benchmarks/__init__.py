"""These check speed, memory and scores. Run `python -m benchmarks.NAME` on a quiet machine."""

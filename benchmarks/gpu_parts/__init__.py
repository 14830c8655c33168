"""These are the parts that `benchmarks/gpu.py` runs, each in a process of its own."""

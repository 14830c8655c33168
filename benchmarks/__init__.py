"""Speed, memory and score targets. Run each as `python -m benchmarks.NAME` on a quiet machine."""

"""Run one part. The arguments are its function, its seconds, and the fields of a `Bench`."""

import faulthandler
import importlib
import json
import sys

from playfield.benchmarks.gpu_parts.bench import Bench


def main() -> None:
    """Call the function, and record any error that ends it."""
    target, seconds, fields = sys.argv[1:]
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds) - 2)  # the log then shows where it hung
    bench = Bench(**json.loads(fields))
    module, _, function = target.partition(".")
    with bench.attempt(target):
        getattr(importlib.import_module(f"{__package__}.{module}"), function)(bench)


if __name__ == "__main__":
    main()

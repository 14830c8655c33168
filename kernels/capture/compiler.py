"""This program compiles the tape in its working folder with AOTInductor."""

import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import torch
from torch._inductor import ir, lowering
from torch._inductor.mkldnn_ir import LinearUnary
from torch.fx.experimental.proxy_tensor import make_fx

from .rewrites import LINEAR, REWRITES
from .tape import Tape

_OPTIONS = {
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,  # which spares seconds of trial builds
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}


def compile_tape(tape: Tape, library: Path) -> None:
    """Write a library that does what the tape does."""
    # Inductor's own rule for this operator takes only weights that never change.
    lowering.lowerings[LINEAR] = lambda *args: ir.TensorBox.create(LinearUnary.create(*args))
    inputs = [layout.zeros() for layout in tape.inputs.values()]
    graph = make_fx(lambda *given: tape.run(given, REWRITES), tracing_mode="fake")(*inputs)
    options = _OPTIONS | {"aot_inductor.output_path": str(Path("built", "library.so").absolute())}
    built = str(torch._inductor.aot_compile(graph, tuple(inputs), options=options))
    # If the library crashes, let it be here and not in a learner.
    torch._C._aoti.AOTIModelContainerRunnerCpu(built, 1).run(inputs)
    partial = library.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(Path(built).read_bytes())
        file.flush()
        os.fsync(file.fileno())
    partial.replace(library)


def _end_with_parent() -> None:
    """The parent holds our input open for as long as it lives."""
    os.read(0, 1)
    shutil.rmtree(Path.cwd(), ignore_errors=True)
    os.killpg(0, 9)


def main() -> None:
    """Compile the tape. The command names the library's path, and the number of threads."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tape = pickle.loads(Path("tape").read_bytes())
    torch.set_num_threads(int(sys.argv[2]))
    try:
        compile_tape(tape, Path(sys.argv[1]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}".splitlines()[0][:200])
    finally:
        shutil.rmtree(Path.cwd(), ignore_errors=True)


if __name__ == "__main__":
    main()

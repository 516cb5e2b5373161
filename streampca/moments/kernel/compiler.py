"""From the kernel's code to a function that this process can call, without the GIL."""

import ctypes
from functools import lru_cache
from threading import Lock
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from streampca.arrays import Array, aligned_empty, aligned_zeros
from streampca.moments.kernel.code import Arguments, module_for
from streampca.moments.kernel.shape import Shape

# All the tasks of a pass ask at once, and one of them should compile.
_COMPILING = Lock()
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(Arguments._fields))


class BoundKernel:
    """A kernel with the buffers that it keeps from call to call, and the panels that it adds."""

    def __init__(
        self, shape: Shape, settings: Array, totals: Array | None, panels: list[int]
    ) -> None:
        with _COMPILING:
            # The machine code lives only as long as its engine.
            self._add_rows, self._engine = _compiled(shape)
        is_own = np.zeros(shape.panels, bool)
        is_own[panels] = True
        totals = aligned_zeros(settings.shape) if totals is None else totals
        scratch = aligned_empty((shape.scratch_values,), shape.real)
        self._buffers = settings, totals, scratch, is_own
        self._addresses = [buffer.ctypes.data for buffer in self._buffers]

    def __call__(self, *arguments: int) -> int:
        """Takes the first of `Arguments`, up to the factors, as addresses and numbers."""
        return self._add_rows(*arguments, *self._addresses)


@lru_cache(maxsize=64)
def _compiled(shape: Shape) -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    for name in features:  # Narrow vectors are compiled as they would be where there are no others.
        features[name] &= shape.vector_bytes == 64 or not name.startswith(("avx512", "avx10"))
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features.flatten(), jit=True)
    module = llvm.parse_assembly(str(module_for(shape)), llvm.create_context())
    # The code is written as it should run, so all that is left is to put variables in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return _SIGNATURE(engine.get_function_address("add_rows")), engine

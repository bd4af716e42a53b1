"""Switches this process to Triton's interpreter, for machines without a GPU, and mends it."""

import os
import sys
from functools import cache
from typing import Any

from batchline_kernels.gpu.emulation import emulated_arch


def use_interpreter() -> None:
    """Call before a kernel is first named. Triton has one mode per process: there is no undoing.

    BATCHLINE_EMULATE overrides it.
    """
    if emulated_arch():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    mend_interpreter()
    # If another library imported Triton first, functions such as tl.max were built for compiling.
    for name, module in list(sys.modules.items()):
        if name.startswith(("triton.language", "batchline_kernels.")):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, triton.JITFunction):
                    setattr(module, attribute, triton.jit(value.fn))


@cache
def mend_interpreter() -> None:
    """Correct, once for the process, two faults that make the interpreter refuse valid kernels."""
    import triton.language as tl
    from triton.runtime import interpreter

    binary_op = interpreter.InterpreterBuilder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    # Triton gives a comparison the type of its operands. A scalar one then broadcasts to numbers,
    # which 3.9 refuses as a mask.
    def with_boolean_comparisons(*args: object) -> object:
        result = binary_op(*args)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    # A scalar is an array of one element. Triton 3.6 calls int() on it, which NumPy 2.4 refuses.
    def with_scalar_indices(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter.InterpreterBuilder.binary_op = with_boolean_comparisons
    interpreter._patch_lang_tensor = with_scalar_indices

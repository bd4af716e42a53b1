"""Switches this process to Triton's interpreter, for machines without a GPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from batchline_kernels.gpu.emulation import emulated_arch

FALSE_HINT = "a false hint"  # how the fault begins when a tl.multiple_of does not hold


def use_interpreter() -> None:
    """Call before a kernel is first named. Triton has one mode per process: there is no undoing.

    BATCHLINE_EMULATE overrides it.
    """
    if emulated_arch():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    from batchline_kernels.gpu.interpreter_fixes import fix_interpreter

    fix_interpreter()
    # If another library imported Triton first, functions such as tl.max were built for compiling.
    for name, module in list(sys.modules.items()):
        if name.startswith(("triton.language", "batchline_kernels.")):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, triton.JITFunction):
                    setattr(module, attribute, triton.jit(value.fn))


@contextmanager
def launched_kernels() -> Iterator[set[str]]:
    """Yield the names of the kernels that the block launches, whether interpreted or compiled."""
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    launched = set()

    def noting(run: Callable[..., object]) -> Callable[..., object]:
        def noted(kernel: Any, /, *args: object, **kwargs: object) -> object:
            launched.add(kernel.fn.__name__)
            return run(kernel, *args, **kwargs)

        return noted

    with (
        patch.object(JITFunction, "run", noting(JITFunction.run)),
        patch.object(InterpretedFunction, "run", noting(InterpretedFunction.run)),
    ):
        yield launched

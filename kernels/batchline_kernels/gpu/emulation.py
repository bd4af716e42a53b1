"""Reads BATCHLINE_EMULATE, and switches this process to the emulator that it asks for."""

import os
import sys

EMULATE_VARIABLE = "BATCHLINE_EMULATE"
EMULATED_ARCHS = ("sm_80", "sm_90")


def emulated_arch() -> str | None:
    """Return the GPU that Triton's launches are emulated for, if there is one."""
    arch = os.environ.get(EMULATE_VARIABLE)
    if arch and arch not in EMULATED_ARCHS:
        raise ValueError(f"{EMULATE_VARIABLE} must be sm_80 or sm_90, got {arch!r}")
    return arch or None


def use_emulator(arch: str) -> None:
    """From now on, compile each launch for `arch` and run its PTX, and do not interpret it."""
    if "triton" in sys.modules and sys.modules["triton"].knobs.runtime.interpret:
        raise RuntimeError(
            f"{EMULATE_VARIABLE} is set, but Triton was imported as an interpreter: unset "
            "TRITON_INTERPRET, or import batchline_kernels first"
        )
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ[EMULATE_VARIABLE] = arch
    import triton

    from batchline_kernels.verification.emulator.driver import EmulatedDriver

    triton.runtime.driver.set_active(EmulatedDriver(arch))

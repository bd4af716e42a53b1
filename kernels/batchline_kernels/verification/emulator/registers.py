"""The registers of a program's threads, and PTX's number formats."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchline_kernels.verification.emulator.ptx import Kernel, Unsupported

Array = NDArray[Any]
Lanes = slice | Array  # the threads that execute an instruction, as an index
Reader = Callable[[Lanes], Array]
Writer = Callable[[Lanes, Any], None]

WARP = 32
SHARED_BASE = 1024  # a GPU reserves the first KiB of shared memory
# These are stored as bits, and computed on as float32.
NARROW_FLOATS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


@cache
def storage(kind: str) -> np.dtype[Any]:
    """Return the NumPy type that holds one value of a PTX type, such as s32 or bf16."""
    if kind in NARROW_FLOATS:
        return np.dtype(f"u{NARROW_FLOATS[kind].itemsize}")
    if kind in ("pred", "tf32"):
        return np.dtype(bool if kind == "pred" else np.uint32)
    letter = {"b": "u", "u": "u", "s": "i", "f": "f"}[kind[0]]
    return np.dtype(f"{letter}{int(kind[1:]) // 8}")


def decode(bits: Array, kind: str) -> Array:
    """Return the values that an array's bytes hold."""
    stored = bits.view(storage(kind))
    if kind == "tf32":  # the tensor cores ignore a float32's last 13 bits
        return np.asarray(stored & 0xFFFFE000).view(np.float32)
    return _every_value(kind)[stored] if kind in NARROW_FLOATS else stored


def encode(values: Array, kind: str, rounding: str = "rn") -> Array:
    """Return values as they are stored. Floats round to nearest, or by rz, rm or rp."""
    if kind in NARROW_FLOATS:
        narrowed = torch.from_numpy(values.astype(np.float32, order="C")).to(NARROW_FLOATS[kind])
        stored: Array = narrowed.view(torch.uint8).numpy().view(storage(kind))
    else:
        stored = values.astype(storage(kind))
    if rounding != "rn":  # a float's neighbours in size are its neighbours in bits
        excess = np.abs(decode(stored, kind)) - np.abs(values)
        towards_zero = (rounding == "rz") | ((rounding == "rm") == (values > 0))
        bits = stored.view(f"u{stored.itemsize}")
        bits -= towards_zero & (excess > 0)
        bits += ~towards_zero & (excess < 0)
    return stored


@cache
def _every_value(kind: str) -> Array:
    codes = np.arange(256 ** NARROW_FLOATS[kind].itemsize).astype(storage(kind))
    return torch.from_numpy(codes).view(NARROW_FLOATS[kind]).float().numpy()


class Registers:
    """Holds each register and kernel parameter as an array with a value for every thread."""

    def __init__(self, kernel: Kernel) -> None:
        self._threads = kernel.threads
        launch_values = [f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"]
        self._bits = kernel.register_bits | dict.fromkeys(
            [*kernel.parameters, *launch_values, "_"], 64
        )
        thread = np.arange(kernel.threads, dtype=np.uint64)
        self.arrays: dict[str, Array] = {
            "%tid.x": thread,
            "%laneid": thread % WARP,
            "%warpid": thread // WARP,
            "%ntid.x": np.full_like(thread, kernel.threads),
            "global_smem": np.full_like(thread, SHARED_BASE),
            # sin and cos take this address, but use local memory only past 10^5, which is refused.
            "__local_depot0": np.zeros_like(thread),
        }

    def __getitem__(self, name: str) -> Array:
        """Return a register's bits. One that was never written holds all ones, which is NaN."""
        if name not in self.arrays:
            if name not in self._bits:
                raise Unsupported(f"the emulator lacks {name}")
            bits = self._bits[name]
            self.arrays[name] = np.full(self._threads, 2**bits - 1, f"u{bits // 8}")
        return self.arrays[name]

    def reader(self, name: str, kind: str) -> Reader:
        """Return a reader of a register or literal. A packed type is read as (threads, 2)."""
        view = self._view(name, kind)
        element = kind.removesuffix("x2")
        if element in NARROW_FLOATS:
            return lambda lanes: decode(view[lanes], element)
        return view.__getitem__

    def writer(self, name: str, kind: str, rounding: str = "rn") -> Writer:
        # An integer is extended to fill a register that is wider than its type.
        view = self[name] if re.fullmatch(r"[bus]\d+", kind) else self._view(name, kind)
        element = kind.removesuffix("x2")
        if element in NARROW_FLOATS or rounding != "rn":
            return lambda lanes, values: view.__setitem__(lanes, encode(values, element, rounding))
        return view.__setitem__

    def vector_reader(self, names: list[str], bits: int) -> Reader:
        """Return a reader of the bits of several registers, as (threads, registers)."""
        views = [self._view(name, f"b{bits}") for name in names]
        return lambda lanes: np.array([view[lanes] for view in views]).T.copy()

    def vector_writer(self, names: list[str], kind: str) -> Writer:
        """Return a writer that spreads each thread's row of bytes over several registers."""
        writers = [self.writer(name, kind) for name in names]

        def write(lanes: Lanes, rows: Array) -> None:
            for writer, column in zip(writers, rows.view(storage(kind)).T, strict=True):
                writer(lanes, column)

        return write

    def address_reader(self, operand: list[str]) -> Reader:
        """Return a reader of [base + offset] as int64. A 32-bit base wraps, as on a GPU."""
        base = self[operand[0]]
        offset = _literal(operand[1] if operand[1:] else "0").astype(base.dtype)
        return lambda lanes: (base[lanes] + offset).astype(np.int64)

    def _view(self, name: str, kind: str) -> Array:
        is_literal = name[0].isdigit() or name[0] == "-"
        bits = _literal(name) if is_literal else self[name]
        columns = bits.view(storage(kind.removesuffix("x2"))).reshape(len(bits), -1)
        view = columns[:, :2] if kind.endswith("x2") else columns[:, 0]  # the low bits
        if is_literal:
            view = bits != 0 if kind == "pred" else view
            return np.broadcast_to(view, (self._threads, *view.shape[1:]))
        return view


def _literal(text: str) -> Array:
    """Return a literal's bits. The prefixes 0f and 0d mark those of a float32 and a float64."""
    is_float = text[:2].lower() in ("0f", "0d")
    try:
        number = int(text[2:], 16) if is_float else int(text.removesuffix("U"), 0)
    except ValueError:
        raise Unsupported(f"the emulator lacks literals such as {text}") from None
    return np.array([number % 2**64], np.uint64)

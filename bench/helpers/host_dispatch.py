"""Triton's own launch path for an H100 that is not there. Call it with the interpreter off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import triton

from batchline_kernels.gpu import launch
from batchline_kernels.gpu.target import Target
from batchline_kernels.verification.offline import GPUS, AbsentDriver

ARCH = "sm_90"


class IdleDriver(AbsentDriver):
    """Loads any kernel, and counts launches in place of making them."""

    def __init__(self) -> None:
        super().__init__(ARCH, device=f"{ARCH}, idle")
        self.launches = 0

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *_: object) -> None:
        self.launches += 1


@contextmanager
def dispatching() -> Iterator[IdleDriver]:
    """A launch binds and specialises its arguments, finds or compiles its kernel, and stops there.

    Its tensors may be on the CPU, where they are allocated faster than on the "meta" device.
    """
    driver = IdleDriver()
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(launch, "current_target", lambda _: Target(ARCH, GPUS[ARCH].sms)),
    ):
        yield driver

"""The backend in plain PyTorch, which the others are compared with."""

from batchline.runtime.backends.base import Backend, Supports
from batchline_kernels import reference


class ReferenceBackend(Backend):
    name = "reference"
    kernels = reference
    supports = Supports(decode_graphs=False)


BACKEND = ReferenceBackend

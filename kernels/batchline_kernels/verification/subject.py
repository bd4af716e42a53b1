"""What the checks need from the kernels under test: a backend of ours, or a user's file."""

from typing import Protocol

from torch import Tensor

from batchline_kernels.verification.caches import Cache
from batchline_kernels.verification.cases import Case

FALSE_HINT = "a false hint"  # how the fault begins when a tl.multiple_of does not hold


class Subject(Protocol):
    """Each method raises an AssertionError for a fault that it sees."""

    @property
    def device(self) -> str: ...

    def run(self, case: Case) -> Tensor: ...

    def verify(self, case: Case) -> Tensor:
        """Runs the case, and holds the result to an oracle."""

    def verify_variant(self, case: Case, variant: Case) -> None:
        """`variant` has the same answer, but is too large or too poisoned for the oracle."""

    def write(self, cache: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None: ...

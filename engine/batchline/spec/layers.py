"""What one layer computes. The runtime builds modules from these, and the simulator prices them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Matrix(NamedTuple):
    outputs: int
    inputs: int

    @property
    def parameters(self) -> int:
        return self.outputs * self.inputs


@dataclass(frozen=True, kw_only=True)
class RotarySpec:
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    theta: float = 10_000.0
    factor: float = 1.0  # how far positions are stretched
    # llama3 and yarn stretch a rotation by how often it turns within the original context.
    low_turns: float = 1.0
    high_turns: float = 1.0
    original_context: float = 0.0
    # These two are yarn's.
    whole_pairs: bool = True  # the blend begins and ends at a pair of dimensions, not between two
    amplitude: float = 1.0  # scales the queries and the keys


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotarySpec
    window: int | None = None  # keys seen, up to and including the query's own
    sinks: bool = False  # a learned logit per head, which joins the softmax
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False

    def matrices(self, hidden: int) -> tuple[Matrix, Matrix]:
        """The fused Q, K and V projection, and the output's."""
        qkv = Matrix((self.heads + 2 * self.kv_heads) * self.head_dim, hidden)
        return qkv, Matrix(hidden, self.heads * self.head_dim)

    def parameters(self, hidden: int) -> int:
        return sum(matrix.parameters for matrix in self.matrices(hidden))

    def kv_bytes_per_token(self, element_bytes: int) -> int:
        scale_bytes = 4 if element_bytes == 1 else 0  # a one-byte cache keeps a float32 per vector
        return 2 * self.kv_heads * (self.head_dim * element_bytes + scale_bytes)


@dataclass(frozen=True, kw_only=True)
class DenseMlpSpec:
    intermediate: int
    bias: bool = False
    activation: str = "silu"  # of the gate, by transformers' name for it

    @property
    def width_per_token(self) -> int:
        return self.intermediate

    def matrices(self, hidden: int) -> tuple[Matrix, Matrix]:
        """The fused gate and up projection, and the down projection."""
        return Matrix(2 * self.intermediate, hidden), Matrix(hidden, self.intermediate)

    def parameters(self, hidden: int) -> int:
        return sum(matrix.parameters for matrix in self.matrices(hidden))


class ClampedGate(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), both clamped at `limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertMlpSpec:
    """A router sends each token to `active` of the experts."""

    expert: DenseMlpSpec
    experts: int
    active: int
    normalise: bool = True  # the chosen experts' shares are scaled to sum to 1
    router_bias: bool = False
    clamped_gate: ClampedGate | None = None  # in place of silu(gate) * up
    interleaved: bool = False  # stored as gpt-oss does, with the gate's and up's outputs in turn

    @property
    def width_per_token(self) -> int:
        return self.active * self.expert.intermediate

    def parameters(self, hidden: int) -> int:
        router = self.experts * hidden
        return router + self.experts * self.expert.parameters(hidden)


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: DenseMlpSpec | ExpertMlpSpec

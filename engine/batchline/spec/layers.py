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


class CacheSpec(NamedTuple):
    """What a layer caches for each token: for each head, one vector of each width.

    Keys and values are two widths. A latent cache would be one head with one width.
    """

    heads: int
    widths: tuple[int, ...]

    @property
    def elements_per_token(self) -> int:
        return self.heads * sum(self.widths)

    def bytes_per_token(self, element_bytes: int) -> int:
        scale_bytes = 4 if element_bytes == 1 else 0  # a one-byte cache keeps a float32 per vector
        return self.elements_per_token * element_bytes + self.heads * len(self.widths) * scale_bytes

    def shapes(self, blocks: int, block_size: int) -> list[tuple[int, ...]]:
        """Return the shape of the paged tensor for each width."""
        return [(blocks, block_size, self.heads, width) for width in self.widths]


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

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(heads=self.kv_heads, widths=(self.head_dim, self.head_dim))

    def matrices(self, hidden: int) -> tuple[Matrix, Matrix]:
        """Return the fused Q, K and V projection, and the output's."""
        qkv = Matrix(self.heads * self.head_dim + self.cache.elements_per_token, hidden)
        return qkv, Matrix(hidden, self.heads * self.head_dim)

    def parameters(self, hidden: int) -> int:
        return sum(matrix.parameters for matrix in self.matrices(hidden))


@dataclass(frozen=True, kw_only=True)
class DenseMlpSpec:
    intermediate: int
    bias: bool = False
    activation: str = "silu"  # of the gate, by transformers' name for it

    @property
    def width_per_token(self) -> int:
        return self.intermediate

    def matrices(self, hidden: int) -> tuple[Matrix, Matrix]:
        """Return the fused gate and up projection, and the down projection."""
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

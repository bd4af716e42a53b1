"""What one layer computes. The runtime builds modules from these, and the simulator prices them."""

import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_EXPANDED_KEYS = 4096  # of a cached context at a time, in latent attention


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
    turning: float = 1.0  # the share of the pairs that rotate; the slowest others stand still
    # llama3 and yarn stretch a rotation by how often it turns within the original context.
    low_turns: float = 1.0
    high_turns: float = 1.0
    original_context: float = 0.0
    # These two are yarn's.
    whole_pairs: bool = True  # the blend begins and ends at a pair of dimensions, not between two
    amplitude: float = 1.0  # scales the queries and the keys


class CacheSpec(NamedTuple):
    """What a layer caches for each token: for each head, one vector of each width.

    Keys and values are two widths. A latent cache is one head with one width.
    """

    heads: int
    widths: tuple[int, ...]

    @property
    def elements_per_token(self) -> int:
        return self.heads * sum(self.widths)

    def bytes_per_token(self, element_bytes: int) -> int:
        return self.elements_per_token * element_bytes + self.scale_bytes(element_bytes)

    def scale_bytes(self, element_bytes: int) -> int:
        """Return the bytes of a token's scales. A one-byte cache keeps a float32 per vector."""
        return 4 * self.heads * len(self.widths) if element_bytes == 1 else 0

    def times_in(self, larger: "CacheSpec") -> int:
        """Return how many caches like this one exactly fill the larger one's tensors, or zero."""
        times = larger.elements_per_token // self.elements_per_token
        filled = [times * self.heads * width for width in self.widths]
        return times if filled == [larger.heads * width for width in larger.widths] else 0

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
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    sinks: bool = False  # a learned logit per head, which joins the softmax
    qk_norm: bool = False
    v_norm: bool = False  # it has no weight, and needs `qk_norm`
    keys_as_values: bool = False  # K's projection serves for V too, and is loaded as both
    qkv_bias: bool = False
    output_bias: bool = False

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(heads=self.kv_heads, widths=(self.head_dim, self.head_dim))

    @property
    def rotary_dim(self) -> int:
        return self.head_dim

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        """Return the fused Q, K and V projection, and the output's."""
        qkv = Matrix(self.heads * self.head_dim + self.cache.elements_per_token, hidden)
        return qkv, Matrix(hidden, self.heads * self.head_dim)

    def parameters(self, hidden: int) -> int:
        return sum(matrix.parameters for matrix in self.matrices(hidden))


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention. A token caches one entry: its latent, then one rotated key.

    A matrix expands the latent into each head's key and value, and the shared rotated key ends
    every key. `head_dim` is the size of that whole key. Absorbed attention applies the matrix to
    the queries and to the results instead, and so reads the entries as they are.
    """

    kv_heads: int = 1  # of the cache, so every rank has all of it
    q_rank: int | None  # the queries pass through a normed bottleneck of this width
    kv_rank: int  # the width of the latent
    rope_dim: int
    value_dim: int
    interleaved: bool  # the checkpoint rotates neighbouring elements together, not the two halves

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(heads=1, widths=(self.entry_dim,))

    @property
    def rotary_dim(self) -> int:
        return self.rope_dim

    @property
    def nope_dim(self) -> int:
        return self.head_dim - self.rope_dim

    @property
    def entry_dim(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def expansion(self) -> Matrix:
        return Matrix(self.heads * (self.nope_dim + self.value_dim), self.kv_rank)

    @property
    def min_expanding_tokens(self) -> int:
        """Return the shortest chunk for which expanding a key costs less than absorbing."""
        expanded = self.nope_dim + self.value_dim
        saved_per_query = 2 * self.kv_rank - expanded
        if saved_per_query <= 0:
            return sys.maxsize
        return self.kv_rank * expanded // saved_per_query + 1

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        """Return the fused down projection, Q's up projection if any, the expansion and the output.

        Without `q_rank`, the first gives the whole queries beside the entry.
        """
        queries = self.heads * self.head_dim
        down = Matrix((self.q_rank or queries) + self.entry_dim, hidden)
        q_up = [Matrix(queries, self.q_rank)] if self.q_rank else []
        return down, *q_up, self.expansion, Matrix(hidden, self.heads * self.value_dim)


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

    def active_parameters(self, hidden: int) -> int:
        return self.parameters(hidden)


class ClampedGate(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), both clamped at `limit`."""

    alpha: float
    limit: float


class SigmoidRouting(NamedTuple):
    """DeepSeek's router. A learned bias on the sigmoid scores moves the choice, but not the shares.

    A token chooses within its best `active_groups`, which are ranked by their two best experts.
    """

    groups: int
    active_groups: int
    scale: float  # of the shares


@dataclass(frozen=True, kw_only=True)
class ExpertMlpSpec:
    """A router sends each token to `active` of the experts."""

    expert: DenseMlpSpec
    experts: int
    active: int
    shared: DenseMlpSpec | None = None  # every token passes through it, beside its experts
    sigmoid: SigmoidRouting | None = None  # in place of a softmax
    normalise: bool = True  # the chosen experts' shares are scaled to sum to 1
    router_bias: bool = False
    clamped_gate: ClampedGate | None = None  # in place of silu(gate) * up
    interleaved: bool = False  # stored as gpt-oss does, with the gate's and up's outputs in turn
    # As in Gemma 4: the shared MLP and the experts each have norms of their own before and after,
    # and the router has learned scales for its input and for each expert.
    normed_branches: bool = False

    @property
    def width_per_token(self) -> int:
        """Return the routed experts' width for one token, without the shared MLP's."""
        return self.active * self.expert.intermediate

    def parameters(self, hidden: int) -> int:
        idle = (self.experts - self.active) * self.expert.parameters(hidden)
        return self.active_parameters(hidden) + idle

    def active_parameters(self, hidden: int) -> int:
        """Count the parameters that one token uses."""
        router = self.experts * hidden
        shared = self.shared.parameters(hidden) if self.shared else 0
        return router + shared + self.active * self.expert.parameters(hidden)


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: DenseMlpSpec | ExpertMlpSpec
    post_norms: bool = False  # each half's result is normed before it joins the residual
    output_scalar: bool = False  # a learned number scales the residual after the layer

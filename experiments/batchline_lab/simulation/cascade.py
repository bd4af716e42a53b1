"""What a cascade adds to one layer: the pass over shared prefixes, and its merge with the tails."""

from collections.abc import Sequence
from typing import NamedTuple

from batchline.scheduling.plan import Span
from batchline.scheduling.shared_prefixes import CascadeRule, shared_prefixes
from batchline_lab.simulation import operators
from batchline_lab.simulation.operators import Heads, Roofline, Work


class CascadeWork(NamedTuple):
    """Totals over a step's shared prefixes."""

    prefixes: int
    members: int
    keys: int  # each prefix's once
    pairs: int  # each prefix's once for each member: the keys that leave the decodes


class CascadeCurves(NamedTuple):
    prefill: Roofline
    decode: Roofline
    elementwise: Roofline
    element_bytes: int

    def time(self, heads: Heads, work: CascadeWork) -> float:
        """A few members make a decode with more heads, and many a prefill. The faster is taken."""
        as_decode = operators.decode_attention(heads, seqs=work.prefixes, keys=work.keys)
        as_prefill = operators.prefill_attention(
            heads, queries=work.members, keys=work.keys, pairs=work.pairs, longest=as_decode.depth
        )
        as_decode = as_decode._replace(flops=as_prefill.flops)
        attention = min(self.decode.time(as_decode), self.prefill.time(as_prefill))
        rows = work.members * heads.query * heads.dim * self.element_bytes
        gather = self.elementwise.time(Work(bytes=2 * rows))
        merge = self.elementwise.time(Work(bytes=3 * rows))
        return gather + attention + merge


def cascade_work(spans: Sequence[Span], rule: CascadeRule) -> CascadeWork | None:
    """None where the engine would decode plainly."""
    decodes = [span for span in spans if len(span.tokens) == 1]
    found = shared_prefixes(
        blocks=[span.blocks for span in decodes],
        cached=[span.start for span in decodes],
        rule=rule,
    )
    if not found:
        return None
    return CascadeWork(
        prefixes=len(found),
        members=sum(len(prefix.members) for prefix in found),
        keys=sum(prefix.keys for prefix in found),
        pairs=sum(len(prefix.members) * prefix.keys for prefix in found),
    )

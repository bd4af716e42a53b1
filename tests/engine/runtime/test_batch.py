from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline.runtime.batch import BatchBuilder, LastSamples
from batchline.runtime.block_tables import BlockTables
from batchline.runtime.stream import Routing
from batchline.scheduling.plan import UNKNOWN, synthetic_span

CPU = torch.device("cpu")
CHUNK = synthetic_span(start=3, length=2, blocks=(5, 2), number=0)
PROMPT = synthetic_span(start=0, length=3, blocks=(7,), number=1)
DECODE = synthetic_span(start=4, length=1, blocks=(1, 0), number=2)


def builder(**routing):
    return BatchBuilder(block_size=4, device=CPU, routing=Routing(**routing))


def test_a_batch_worked_out_by_hand():
    spans = [
        CHUNK._replace(tokens=(10, 11), positions=(90, 90)),
        PROMPT._replace(tokens=(20, 21, 22), sample_at=1),
        DECODE._replace(tokens=(30,), sample_at=None),
    ]
    batch = builder().build(spans)
    assert batch.tokens.tolist() == [30, 20, 21, 22, 10, 11]
    assert batch.positions.tolist() == [4, 0, 1, 2, 90, 90]
    assert batch.slots.tolist() == [0, 28, 29, 30, 23, 8]  # whatever the positions are
    assert batch.sample_rows.tolist() == [5, 2]
    assert (batch.decodes.rows, batch.prompts.rows) == (slice(0, 1), slice(1, 4))
    assert batch.chunks.block_table.tolist() == [[5, 2]]
    assert batch.chunks.kv_lens.tolist() == [5]


@pytest.mark.parametrize(
    ("routing", "spans", "groups"),
    [
        ({"prompts_read_cache": True}, [PROMPT], {"chunks": [0, 3]}),
        ({"prompts_join_chunks": True}, [PROMPT], {"prompts": [0, 3]}),
        ({"prompts_join_chunks": True}, [PROMPT, CHUNK], {"chunks": [0, 3, 5]}),
        ({"one_launch": True}, [CHUNK, PROMPT, DECODE], {"mixed": [0, 1, 4, 6]}),
        ({"one_launch": True}, [DECODE], {"decodes": [0, 1]}),
    ],
)
def test_routing(routing, spans, groups):
    batch = builder(**routing).build(spans)
    found = {name: getattr(batch, name) for name in ("decodes", "prompts", "chunks", "mixed")}
    assert {name: group.cu_seqlens_q.tolist() for name, group in found.items() if group} == groups


def test_an_unknown_token_is_the_last_steps_sample():
    last = LastSamples(torch.tensor([41, 42]), request_ids=[99, DECODE.request_id])
    batch = builder().build([PROMPT, DECODE._replace(tokens=(UNKNOWN,))], last)
    assert batch.tokens.tolist() == [42, 0, 0, 0]


def test_only_new_blocks_are_sent():
    tables = BlockTables(CPU)

    def sent(ids, blocks):
        update = tables.update(ids, blocks)
        tables.apply(torch.tensor(update.indices), torch.tensor(update.blocks, dtype=torch.int32))
        return update.blocks.tolist()

    assert sent([1, 2], [(4, 5), (6,)]) == [4, 5, 6]
    assert sent([2, 1], [(6,), (4, 5, 9)]) == [9]
    assert sent([2], [(6,)]) == []
    assert sent([1, 2], [(4, 5, 9), (8, 3)]) == [8, 3]  # it was preempted, and came back


BLOCKS = st.lists(st.integers(0, 3), min_size=1, max_size=9).map(tuple)
STEP = st.dictionaries(st.integers(0, 12), BLOCKS, min_size=1, max_size=6)


@given(st.lists(st.tuples(STEP, st.booleans()), max_size=12))
def test_the_table_is_right_after_any_steps_and_interruptions(steps):
    batches = builder()
    for blocks_of, interrupted in steps:
        spans = [
            synthetic_span(4 * len(blocks) - 1, 1, blocks, number)
            for number, blocks in blocks_of.items()
        ]
        if interrupted:
            with (
                patch("batchline.runtime.batch.upload", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                batches.build(spans)
        batch = batches.build(spans)
        for row, blocks in zip(batch.decodes.block_table.tolist(), blocks_of.values(), strict=True):
            assert tuple(row[: len(blocks)]) == blocks
        assert batch.slots.tolist() == [4 * blocks[-1] + 3 for blocks in blocks_of.values()]


def test_two_spans_of_one_request_are_refused():
    with pytest.raises(ValueError, match="two spans with one request id"):
        builder().build([DECODE, DECODE])

import torch

from batchline.runtime.batch import build_batch
from batchline.scheduling.plan import synthetic_span


def test_a_batch_worked_out_by_hand():
    chunk = synthetic_span(start=3, length=2, blocks=(5, 2))
    prompt = synthetic_span(start=0, length=3, blocks=(7,))
    decode = synthetic_span(start=4, length=1, blocks=(1, 0))
    spans = [
        chunk._replace(tokens=(10, 11), positions=(90, 90)),
        prompt._replace(tokens=(20, 21, 22), sample_at=1),
        decode._replace(tokens=(30,), sample_at=None),
    ]
    batch = build_batch(spans, block_size=4, device=torch.device("cpu"))
    assert batch.tokens.tolist() == [30, 20, 21, 22, 10, 11]
    assert batch.positions.tolist() == [4, 0, 1, 2, 90, 90]
    assert batch.slots.tolist() == [0, 28, 29, 30, 23, 8]  # whatever the positions are
    assert batch.sample_rows.tolist() == [5, 2]
    assert (batch.decodes.rows, batch.prompts.rows) == (slice(0, 1), slice(1, 4))
    assert batch.chunks.block_table.tolist() == [[5, 2]]
    assert batch.chunks.kv_lens.tolist() == [5]

import torch

from helpers.host_counter import Counts, counting


def test_it_sees_unpinned_copies_and_waits_and_leaves_out_views():
    with counting() as counts:
        on_device = torch.arange(4).to("meta")
        pinned = torch.empty(4, pin_memory=True).to("meta", non_blocking=True)
        total = (on_device[:2] + pinned.view(2, 2)).sum()
        total.item()
        on_device.cpu()
    assert counts == Counts(launches=2, uploads=2, unpinned_uploads=1, syncs=2)

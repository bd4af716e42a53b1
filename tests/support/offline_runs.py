"""Reads back what W&B logged offline. W&B has no reader of its own in Python."""

import json
import struct
from pathlib import Path

# The file is a LevelDB log after a header of its own: records are cut to fit in blocks.
FILE_HEADER = 7
BLOCK = 32768
FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
CLOSING_KINDS = (1, 4)  # a whole record, or the last fragment of one


class OfflineRun:
    def __init__(self, log):
        self._files = log.parent / "files"
        records = list(_records(log.read_bytes()))
        self.identity = next(record.run for record in records if record.HasField("run"))
        self.artifacts = [record.artifact for record in records if record.HasField("artifact")]
        self.summary = {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for record in records
            for item in (*record.history.item, *record.summary.update)
        }

    def media(self, key):
        return self._files / self.summary[f"{key}/path"]


def offline_runs(output_dir):
    return [OfflineRun(log) for log in Path(output_dir).glob("wandb/offline-run-*/*.wandb")]


def _records(content):
    from wandb.proto.wandb_internal_pb2 import Record

    position = FILE_HEADER
    fragments = b""
    while position + FRAGMENT.size <= len(content):
        left_in_block = BLOCK - position % BLOCK
        if left_in_block < FRAGMENT.size:
            position += left_in_block
            continue
        _, length, kind = FRAGMENT.unpack_from(content, position)
        position += FRAGMENT.size + length
        fragments += content[position - length : position]
        if kind in CLOSING_KINDS:
            yield Record.FromString(fragments)
            fragments = b""

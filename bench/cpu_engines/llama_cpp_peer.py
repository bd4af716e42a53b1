"""llama.cpp as a peer, through its C API. Its modes are the weights' and the cache's type.

The loop batches as its server does: every running sequence's next token, and then prompts.
"""

import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import llama_cpp
import numpy as np

from cpu_engines.turns import Generate, Output, Setup, converted, serve
from harness.workloads import BenchRequest

GGML_TYPES = {"float32": 0, "bfloat16": 30}


@dataclass
class _Sequence:
    request: BenchRequest
    unread: list[int]  # the rest of the prompt, or the last token
    position: int = 0
    output: list[int] = field(default_factory=list)


class _Batcher:
    def __init__(self, path: Path, setup: Setup) -> None:
        self._setup = setup
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = setup.slots * setup.max_tokens
        settings.n_seq_max = setup.slots
        settings.n_batch = settings.n_ubatch = setup.step_tokens
        settings.n_threads = settings.n_threads_batch = setup.threads
        settings.type_k = settings.type_v = GGML_TYPES[setup.mode]
        # The fastest of these two settings' four combinations.
        settings.kv_unified = True
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(setup.step_tokens, 0, 1)

    def generate(self, requests: Sequence[BenchRequest]) -> Output:
        sequences = [_Sequence(request, request.prompt_ids) for request in requests]
        waiting = deque(sequences)
        running: dict[int, _Sequence] = {}  # by slot, oldest first
        while waiting or running:
            for slot in range(self._setup.slots):
                if slot not in running and waiting:
                    running[slot] = waiting.popleft()
            for slot, row in self._step(running).items():
                sequence = running[slot]
                logits = llama_cpp.llama_get_logits_ith(self._context, row)
                sequence.unread = [int(np.ctypeslib.as_array(logits, (self._vocab,)).argmax())]
                sequence.output += sequence.unread
                if len(sequence.output) == sequence.request.max_new_tokens:
                    memory = llama_cpp.llama_get_memory(self._context)
                    llama_cpp.llama_memory_seq_rm(memory, slot, -1, -1)
                    del running[slot]
        return Output([sequence.output for sequence in sequences])

    def _step(self, running: dict[int, _Sequence]) -> dict[int, int]:
        """Run one batch, and return the row of each slot that has logits."""
        taken = {}
        budget = self._setup.step_tokens
        for slot, sequence in running.items():  # the decodes are the oldest
            taken[slot] = sequence.unread[:budget]
            budget -= len(taken[slot])

        batch = self._batch
        batch.n_tokens = 0
        sampling = {}
        for slot in sorted(taken):  # llama.cpp splits a batch where its slots are out of order
            sequence = running[slot]
            for token in taken[slot]:
                row = batch.n_tokens
                batch.token[row] = token
                batch.pos[row] = sequence.position
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = slot
                batch.logits[row] = False
                batch.n_tokens += 1
                sequence.position += 1
            sequence.unread = sequence.unread[len(taken[slot]) :]
            if not sequence.unread:
                sampling[slot] = batch.n_tokens - 1
                batch.logits[sampling[slot]] = True
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return sampling


def load(setup: Setup) -> Generate:
    def convert(target: Path) -> None:  # in another process, whose memory is not counted
        command = [sys.executable, "-m", "cpu_engines.gguf_export"]
        subprocess.run([*command, setup.model, setup.mode, str(target)], check=True)

    llama_cpp._logger.set_verbose(False)
    return _Batcher(converted(setup, f"{setup.mode}.gguf", convert), setup).generate


if __name__ == "__main__":
    serve(load)

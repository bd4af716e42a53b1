"""A forked process works, on as many threads as its parent, or says to use `spawn`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")

START = """
import multiprocessing, os, sys, threading
from concurrent.futures import ProcessPoolExecutor
import torch
from batchline import LLM, SamplingParams

def tokens(llm):
    return llm.generate([[5, 6, 7] * 20], SamplingParams(temperature=0, max_tokens=4))[0].token_ids

def in_a_child(work):
    if not (child := os.fork()):
        sys.exit(not work())
    assert os.waitpid(child, 0)[1] == 0

def is_refused(llm):
    try:
        tokens(llm)
    except RuntimeError as error:
        return "spawn" in str(error)
"""

ONE_RANK = """
def own(backend):
    torch.ones(2**20).exp()  # large enough for PyTorch's threads
    assert torch.get_num_threads() == 2
    return tokens(LLM(sys.argv[1], backend=backend))

def inherited(_):
    return tokens(llm)

fork = multiprocessing.get_context("fork")
torch.ones(2**20).exp()
with fork.Pool(1) as pool:
    expected = pool.apply(own, ["reference"])
llm = LLM(sys.argv[1])
assert tokens(llm) == expected
with fork.Pool(1) as pool:
    assert pool.map(own, ["cpu", "reference"]) == [expected] * 2
with ProcessPoolExecutor(1, fork) as pool:
    assert pool.submit(inherited, 0).result() == expected
in_a_child(lambda: tokens(llm) == expected and not in_a_child(lambda: tokens(llm) == expected))
assert tokens(llm) == expected

user = threading.Thread(target=llm._lock.acquire)  # as a call that is under way does
user.start(), user.join()
in_a_child(lambda: is_refused(llm))
"""

TWO_RANKS = """
with LLM(sys.argv[1], backend="reference", tensor_parallel=2) as llm:
    expected = tokens(llm)
    in_a_child(lambda: is_refused(llm))
    assert tokens(llm) == expected and llm.executor.followers.launcher._folder.exists()
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [ONE_RANK, TWO_RANKS], ids=["one rank", "two ranks"])
def test_forks(tiny_model, script):
    variables = {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", START + script, tiny_model]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            assert process.wait(240) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a child that hangs

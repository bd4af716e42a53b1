"""NCCL's abort waits until every graph that holds its collectives is destroyed.

One rank runs here on the stand-in GPU, with stand-ins for its groups and for the other ranks.
"""

import gc
import threading
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from batchline import LLM
from batchline.config import EngineConfig
from batchline.runtime.graphs import runner
from batchline.runtime.graphs.runner import CudaCapture
from batchline.runtime.ranks import RankError, RankSetup, followers
from batchline.runtime.ranks.connection import Connection
from batchline.runtime.ranks.worker import follow
from batchline.scheduling.plan import Plan, synthetic_span
from batchline.spec.loading import load_spec
from support.generation import GREEDY
from support.stand_in_gpu import stand_in_gpu
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the interpreter")
SETTINGS = {"tensor_parallel": 2, "dtype": "float32", "max_num_seqs": 2, "max_model_len": 32}
ONE_TOKEN = replace(GREEDY, max_tokens=1)
DONE = SimpleNamespace(wait=lambda: None)


class Group:
    """Its other ranks add nothing to a sum."""

    def allreduce(self, tensors, options=None):
        return DONE

    def broadcast(self, tensors, options):
        return DONE

    def allgather(self, parts, tensors, options):
        for part in parts[0]:
            part.copy_(tensors[0])
        return DONE


class Nccl(Group):
    def __init__(self, gpu):
        self.gpu = gpu
        self.graphs = []  # as a traceback or a caller would, it keeps them from being collected
        self.workers = []
        self.aborted = threading.Event()

    def allreduce(self, tensors, options=None):
        assert tensors[0].is_cuda
        if self.gpu.capturing:
            self.graphs.append(self.gpu.capturing)
        return DONE

    def abort(self):
        assert self.graphs, "the test captured no collective"
        assert not set(self.graphs) & set(self.gpu.live_graphs()), "it would wait for a graph"
        assert all(each.killed for each in self.workers), "it might wait for another rank"
        self.aborted.set()


class Workers:
    def __init__(self, nccl):
        self.store = dist.HashStore()
        self.store.set("ready/1", "")
        self.death = None
        self.killed = False
        nccl.workers.append(self)

    def ended(self):
        return self.death

    def kill(self):
        self.killed = True

    def close(self):
        pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))


@pytest.fixture
def nccl(model, monkeypatch):
    def open_group(*_):
        return nccl

    open_group.Options = SimpleNamespace
    monkeypatch.setattr(dist, "ProcessGroupNCCL", open_group, raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(Connection, "_gloo", lambda *_: Group())
    monkeypatch.setattr(followers, "Workers", lambda *_: Workers(nccl))
    with stand_in_gpu() as gpu:
        nccl = Nccl(gpu)
        yield nccl


def with_a_graph(model):
    llm = LLM(model, **SETTINGS)
    llm.generate([[1]], ONE_TOKEN)
    return llm


def test_the_stand_in_refuses_an_abort_before_the_graphs_are_destroyed(model, nccl):
    with with_a_graph(model), pytest.raises(AssertionError, match="wait for a graph"):
        nccl.abort()


def test_close(model, nccl):
    with_a_graph(model).close()
    assert nccl.aborted.is_set()


def test_the_finaliser_when_the_engine_is_collected(model, nccl):
    graphs = with_a_graph(model).executor.graphs
    gc.collect()
    assert nccl.aborted.is_set()
    assert graphs.enabled


def test_the_finaliser_at_exit_when_the_engine_is_still_alive(model, nccl, monkeypatch):
    finalisers = []
    finalize = weakref.finalize
    with monkeypatch.context() as patch:
        patch.setattr(
            "batchline.runtime.ranks.leader.weakref",
            SimpleNamespace(finalize=lambda *given: finalisers.append(finalize(*given))),
        )
        _llm = with_a_graph(model)
    (finaliser,) = finalisers
    assert finaliser.atexit
    finaliser()
    assert nccl.aborted.is_set()


def test_a_draft_models_graphs_hold_no_collective(model, nccl):
    with LLM(model, speculation="draft", draft_model=model, **SETTINGS) as llm:
        llm.generate([[1]], ONE_TOKEN)
    assert nccl.aborted.is_set()
    assert nccl.gpu.live_graphs()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_warm_up_that_fails_while_it_holds_the_graphs_itself(model, nccl, error):
    llm = with_a_graph(model)

    def fail(batch):
        assert llm.executor.graphs is None
        raise error

    llm.executor.model.forward = fail
    with pytest.raises(error):
        llm.executor.warm_up()
    assert nccl.aborted.is_set()


@pytest.mark.parametrize("error", [RuntimeError, ValueError], ids=["discarded", "fatal"])
def test_a_capture_that_fails_after_its_collectives(model, nccl, error):
    llm = LLM(model, **SETTINGS)
    decoder = llm.executor.model.decoder
    forward = decoder.forward

    def fail_in_a_capture(**arguments):
        hidden = forward(**arguments)
        if nccl.gpu.capturing:
            raise error
        return hidden

    decoder.forward = fail_in_a_capture
    outcome = pytest.raises(error) if error is ValueError else pytest.warns(match="graphs are off")
    with llm, outcome:
        llm.generate([[1]], ONE_TOKEN)
    assert nccl.aborted.is_set()


def test_the_watcher_when_a_rank_dies_just_before_a_replay(model, nccl):
    llm = with_a_graph(model)
    build = llm.executor.batches.build

    def lose_a_rank(*arguments):
        nccl.workers[0].death = "rank 1 was killed"
        assert nccl.aborted.wait(20)
        return build(*arguments)

    llm.executor.batches.build = lose_a_rank
    with pytest.raises(RankError, match="rank 1 was killed"):
        llm.generate([[1]], ONE_TOKEN)


def test_a_replay_that_is_stuck_keeps_its_graph_until_it_returns(nccl, monkeypatch):
    """Only the abort would free it, so `close` must come back and let the abort begin."""
    monkeypatch.setattr(runner, "MAX_CLOSE_WAIT_S", 0)
    capture = CudaCapture()
    replay = capture(lambda: torch.ones(1, device="cuda"))
    (graph,) = nccl.gpu.live_graphs()

    def stuck():
        watcher = threading.Thread(target=capture.close)
        watcher.start()
        watcher.join()
        assert nccl.gpu.live_graphs() == [graph]

    graph.replay = stuck
    replay()
    assert not nccl.gpu.live_graphs()


@pytest.mark.parametrize(
    ("last", "error"),
    [(None, None), (RankError("lost"), RankError), (("no_such_method", ()), AttributeError)],
    ids=["closed", "lost another", "failed"],
)
def test_a_follower(model, nccl, monkeypatch, last, error):
    calls = [("submit", (Plan((synthetic_span(0, 1, (0,), 0),)),)), last]

    def receive(connection):
        if isinstance(calls[0], Exception):
            raise calls[0]
        return calls.pop(0)

    monkeypatch.setattr(Connection, "receive", receive)
    store = dist.HashStore()
    store.set("connect", "")
    setup = RankSetup(model, load_spec(model), EngineConfig(**SETTINGS), on_one_machine=True)
    with pytest.raises(error) if error else nullcontext():
        follow(store, rank=1, device_index=0, setup=setup)
    assert nccl.aborted.is_set()
    assert store.check(["failure/1"]) == (error is AttributeError)

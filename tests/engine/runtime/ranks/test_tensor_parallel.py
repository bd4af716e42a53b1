"""Real processes on gloo. Each costs seconds to start, so a test asks several things of them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.model.decoder import Decoder
from batchline.model.loader import Loader
from batchline.model.operations import Operations, Ranks
from batchline.model.weights import Checkpoint
from batchline.runtime.ranks import RankError
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec
from batchline.spec.model import shard
from support.generation import GREEDY, PROMPTS, generate
from support.ranks import capture_nothing
from support.sweeps import COMMAND, QUIET, ROOT, column, sweep
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*reference")
TIGHT = {"backend": "cpu", "block_size": 4, "num_blocks": 14, "chunk_size": 12}
SEEDED = SamplingParams(max_tokens=8, seed=3, top_k=40, logprobs=2, prompt_logprobs=0)
SMALL_SWEEP = ("study=single", "workload=fixed", "workload.num_requests=3", *QUIET)
SMALL_SWEEP += ("workload.input_len=9", "workload.output_len=4", "backend=cpu")


def workers_of(llm):
    return [psutil.Process(each.pid) for each in llm.executor.followers.launcher.processes.values()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3", 2),
        ("gpt_oss", 4),  # there are two KV heads
        slow("qwen2", 4),
        slow("mixtral", 2),
        slow("qwen3_moe", 4),
    ],
)
def test_ranks_give_one_ranks_tokens(family, ranks, tmp_path):
    extras = {"attention_bias": True, "tie_word_embeddings": True} if family == "qwen3" else {}
    folder = save_tiny_model(tmp_path, family, **extras)
    alone = LLM(folder, **TIGHT)
    expected = generate(alone)
    with LLM(folder, tensor_parallel=ranks, overlap=True, prefix_caching=True, **TIGHT) as llm:
        workers = workers_of(llm)
        listening = [each for worker in workers for each in worker.net_connections()]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        assert llm.executor.model.layers[0].cache.k.shape[2] == 1
        assert generate(llm) == expected

        (ours,) = llm.generate(PROMPTS[:1], SEEDED)
        (theirs,) = alone.generate(PROMPTS[:1], SEEDED)
        assert ours.token_ids == theirs.token_ids
        for one, other in zip(ours.prompt_logprobs[1:], theirs.prompt_logprobs[1:], strict=True):
            assert one == pytest.approx(other, abs=1e-4)

        graphs = llm.executor.use_graphs(capture_nothing)
        llm.executor.warm_up()
        llm.engine.scheduler.reset()  # the warm-up overwrote cached blocks
        assert generate(llm) == expected
        assert graphs.enabled
    assert len(workers) == ranks - 1
    assert all(map(has_ended, workers))
    with pytest.raises(RuntimeError, match="closed"):
        generate(llm)


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell starts in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_leaves_the_ranks_usable_and_a_killed_one_is_named(tiny_model, monkeypatch):
    with LLM(tiny_model, tensor_parallel=2, **TIGHT) as llm:
        forward = llm.executor.model.forward
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                llm.executor.model,
                "forward",
                lambda batch: signal.raise_signal(signal.SIGINT) or forward(batch),
            )
            generate(llm)
        assert generate(llm) == generate(tiny_model)

        (worker,) = workers_of(llm)
        llm.add_request(PROMPTS[0], replace(GREEDY, max_tokens=40))
        llm.step()
        worker.kill()
        for _ in range(2):
            with pytest.raises(RankError, match=rf"rank 1 \(process {worker.pid}\) was killed"):
                llm.step()


def test_a_rank_that_dies_as_it_starts_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(RankError, match=r"rank 1 .* exited with status 1"):
        LLM(tiny_model, tensor_parallel=2)


def test_no_worker_outlives_a_parent_that_is_killed(tiny_model):
    script = (
        "import sys; from batchline import LLM; "
        "llm = LLM(sys.argv[1], tensor_parallel=2, backend='reference', random_weights=True); "
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tiny_model], **pipes) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        folder = worker.cmdline()[4]
        parent.kill()
    deadline = time.monotonic() + 60
    while not has_ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not os.path.exists(folder)


@pytest.mark.parametrize(
    ("ranks", "changes", "cause"),
    [
        (3, {}, "does not divide 4:2 heads"),
        (4, {"intermediate_size": 90}, "does not divide the MLP's width of 90"),
        (0, {}, "tensor_parallel must be"),
    ],
)
def test_a_shape_that_does_not_divide_starts_nothing(ranks, changes, cause, tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, **changes)
    (folder / "model.safetensors").unlink()
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(SettingError, match=cause):
        LLM(folder, tensor_parallel=ranks)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_a_rank_reads_the_share_that_the_simulator_prices(family, tmp_path):
    folder = str(save_tiny_model(tmp_path, family, vocab_size=260))
    spec = load_spec(folder)
    read = []

    class Counting(Checkpoint):
        def take(self, name, *shape):
            tensor = super().take(name, *shape)
            if tensor.ndim > 1 and not name.endswith("bias"):
                read.append(tensor.untyped_storage().nbytes() // 4)
            return tensor

    ranks = Ranks()
    ranks.rank, ranks.count = 3, 4
    loader = Loader(
        weights=Counting(ModelFiles(folder)),
        operations=Operations(),
        device=torch.device("cpu"),
        dtype=torch.float32,
        ranks=ranks,
    )
    Decoder(spec, loader)
    share = shard(spec, 4)
    assert sum(read) == share.layer_parameters + share.embedding_parameters
    assert 0.25 <= sum(read) / (spec.layer_parameters + spec.embedding_parameters) < 0.28


@pytest.mark.slow
def test_smollm2_runs_a_sweep_on_three_ranks(tmp_path):
    before = set(psutil.Process().children())
    assert sweep(tmp_path, *SMALL_SWEEP, "tensor_parallel=1,3") == 0
    assert column(tmp_path, "tensor_parallel") == ["1", "3"]
    assert column(tmp_path, "total_output_tokens") == ["12", "12"]
    assert set(psutil.Process().children()) <= before


def torchrun(port, *command, nodes=1, node=0, each=2):
    arguments = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={each}"]
    arguments += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return subprocess.Popen([*launcher, *arguments, *map(str, command)], env=environment)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
def test_a_script_runs_once_under_two_torchruns(tiny_model, tmp_path, port):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from batchline import LLM, SamplingParams\n"
        "for _ in range(2):\n"
        "    with LLM(sys.argv[1], tensor_parallel=2, backend='cpu') as llm:\n"
        f"        (output,) = llm.generate([{PROMPTS[0]}], {GREEDY!r})\n"
        "    print(output.token_ids, file=open(sys.argv[2], 'a'), flush=True)\n"
    )
    out = tmp_path / "tokens"
    nodes = [torchrun(port, script, tiny_model, out, nodes=2, node=n, each=1) for n in range(2)]
    assert [node.wait(600) for node in nodes] == [0, 0]
    assert list(map(json.loads, out.read_text().splitlines())) == generate(tiny_model)[:1] * 2


@pytest.mark.slow
def test_a_sweep_under_torchrun_goes_on_after_a_point_that_fails(tiny_model, tmp_path, port):
    overrides = [f"model.path={tiny_model}", f"output_dir={tmp_path}", "tensor_parallel=4,1,2"]
    launcher = torchrun(port, COMMAND[1], *SMALL_SWEEP, *overrides, "num_blocks=999999999,64")
    assert launcher.wait(600) != 0
    assert column(tmp_path, "status") == ["failed", "failed", "failed", "ok", "failed", "ok"]
    assert "torchrun started 2" in column(tmp_path, "error")[1]


@pytest.mark.slow
def test_the_gpu_suite_rehearses_its_stage_for_several_gpus(tmp_path):
    flags = ["--rehearse", "--stages", "ranks", "--out", tmp_path]
    subprocess.run([sys.executable, ROOT / "bench/gpu_suite.py", *flags], check=True)
    rows = json.loads((tmp_path / "ranks.json").read_text())["rows"]
    assert [row["same_tokens"] for row in rows] == [True, True]

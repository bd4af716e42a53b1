"""The command's `main`, in this process. tests/promises starts the installed command."""

import json
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchline.serving.cli import _parser, main
from batchline.serving.server import Server, bind
from support.servers import ENDLESS, Running

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, on /v1/completions


@contextmanager
def command(*flags):
    """Run `main` on a thread, and yield its server. Once signalled it must exit with 0."""
    started = queue.SimpleQueue()
    run = Server.run

    def announced(server, sockets):
        started.put(Running(server, sockets[0].getsockname()[1], api_key=None))
        run(server, sockets)

    with patch.object(Server, "run", announced), ThreadPoolExecutor(1) as thread:
        status = thread.submit(main, ["--port=0", *flags])
        status.add_done_callback(lambda _: started.put(None))
        server = started.get()
        assert server, f"main ended with {status.result()}"
        try:
            yield server
        finally:
            server.signal()
        assert status.result() == 0


@pytest.mark.parametrize("policy", ["continuous", "static"])
def test_the_command_binds_loopback_and_drains_on_sigterm(tiny_model, policy, capsys):
    flags = (f"--model={tiny_model}", "--chunk-size=null", "--prefix-caching", f"--policy={policy}")
    with command(*flags) as server:
        assert capsys.readouterr().out.split()[-1] == f"http://127.0.0.1:{server.port}"
        options = ENDLESS | {"max_tokens": 800, "stream_options": {"include_usage": True}}
        stream = server.complete("x", stream=True, **options)
        server.signal()
        assert list(stream)[-1].usage.completion_tokens == 800


def test_the_command_names_a_taken_port(tiny_model, capsys):
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        assert main([f"--model={tiny_model}", f"--port={taken.getsockname()[1]}"]) == 2
    assert capsys.readouterr().err.startswith("error: --host 127.0.0.1 --port")


@pytest.mark.parametrize(
    ("flags", "overlap"), [([], None), (["--overlap"], True), (["--no-overlap"], False)]
)
def test_the_overlap_flag_has_three_states(flags, overlap):
    assert _parser().parse_args(flags).overlap is overlap


def test_generation_config_gives_requests_the_checkpoints_defaults(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("hello", return_tensors="pt").input_ids
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=16)
    expected = tokenizer.decode(tokens[0, prompt.shape[1] :]).rstrip("\ufffd")

    with command(f"--model={folder}", "--backend=reference", "--generation-config") as server:
        assert server.complete(seed=1).choices[0].text == expected != ""
        assert server.complete(seed=1, extra_body={"top_k": 0}).choices[0].text != expected

import json
import shutil
import signal
import subprocess
import sys

import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.mark.filterwarnings("ignore:deprecated")  # the client, on /v1/completions
def test_the_flag_gives_requests_the_checkpoints_defaults(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("hello", return_tensors="pt").input_ids
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=16)
    expected = tokenizer.decode(tokens[0, prompt.shape[1] :]).rstrip("\ufffd")

    script = "import sys; from batchline.serving.cli import main; sys.exit(main())"
    flags = [f"--model={folder}", "--port=0", "--backend=reference", "--generation-config"]
    command = [sys.executable, "-c", script, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")

            def complete(**options):
                reply = client.completions.create(model=str(folder), prompt="hello", **options)
                return reply.choices[0].text

            assert complete(seed=1) == expected != ""
            assert complete(seed=1, extra_body={"top_k": 0}) != expected
        finally:
            server.send_signal(signal.SIGTERM)

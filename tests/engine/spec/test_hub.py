"""Models by hub id, from a mock hub on the loopback."""

import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from shutil import copytree
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download, snapshot_download
from huggingface_hub.utils import _http

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.executor import ModelExecutor
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec
from batchline.text.generation_config import read_eos_ids, read_sampling_defaults
from support.generation import generate
from support.tiny_models import rewrite_config, rewrite_tensors

REPO = "someone/model"
OLD = "a" * 40
NEW = "b" * 40
GENERATION = "generation_config.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        route = self.path.partition("?")[0]
        if route.startswith(f"/api/models/{REPO}"):
            return self.answer(200, self.listing(is_tree="/tree/" in route), hub.main)
        if not route.startswith(f"/{REPO}/resolve/"):
            return self.answer(404)
        revision, _, name = route.removeprefix(f"/{REPO}/resolve/").partition("/")
        fault = hub.faults.get(name) or hub.faults.get("*")
        if fault == "silence":
            return hub.ended.wait(2)
        if fault == "hang up":
            return None
        if isinstance(fault, int):
            return self.answer(fault)
        commit = hub.main if revision == "main" or fault == "only main" else revision
        file = hub.commits[commit] / name
        if file.is_file():
            return self.answer(200, file.read_bytes(), commit)
        return self.answer(404, commit=None if hub.is_mirror else commit)

    do_HEAD = do_GET

    def listing(self, is_tree):
        files = list(self.server.commits[self.server.main].iterdir())
        tree = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": OLD}
            for file in files
        ]
        siblings = [{"rfilename": file.name} for file in files]
        info = {"id": REPO, "sha": self.server.main, "siblings": siblings}
        return json.dumps(tree if is_tree else info).encode()

    def answer(self, status, body=b"", commit=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if commit:
            self.send_header("X-Repo-Commit", commit)
        if commit and status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """It has two commits, whose configs, weights and end tokens all differ. OLD is the newest."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits = {commit: copytree(tiny_model, tmp_path / commit) for commit in (OLD, NEW)}
    new = server.commits[NEW]
    rewrite_config(new, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    rewrite_tensors(new / "model.safetensors", lambda old: {n: x.flip(0) for n, x in old.items()})
    (new / GENERATION).write_text('{"eos_token_id": 7, "top_k": 3}')
    server.main = OLD
    server.faults = {}
    server.asked = []
    server.is_mirror = False  # a mirror's 404 names neither a cause nor a commit
    server.ended = threading.Event()

    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))  # between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.ended.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("fault", [500, 503, 429, 403, "hang up"])
@pytest.mark.parametrize(
    "name", [GENERATION, "tokenizer.json", "chat_template.jinja", "model.safetensors"]
)
def test_a_file_that_the_hub_fails_to_give_is_not_absent(hub, name, fault):
    hub.faults[name] = fault
    with pytest.raises(SettingError, match=f"the hub did not give {name}"):
        LLM(REPO)
    hub.faults.clear()
    assert ModelFiles(REPO).find(name)


def test_a_time_out_is_not_absence(hub, monkeypatch):
    files = ModelFiles(REPO)
    files.require("config.json")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.02)
    hub.faults[GENERATION] = "silence"
    with pytest.raises(SettingError, match=f"did not give {GENERATION} .*Timeout"):
        read_eos_ids(files, None)


def test_an_old_cached_config_is_not_mixed_with_newer_files(hub):
    hf_hub_download(REPO, "config.json")
    hub.main = NEW
    assert read_sampling_defaults(ModelFiles(REPO))["top_k"] == 3
    llm = LLM(REPO)
    assert generate(llm) == generate(hub.commits[NEW]) != generate(hub.commits[OLD])
    assert 7 in read_eos_ids(llm.executor.files, None)
    assert ModelFiles(REPO).commit() == NEW


def test_a_rank_reads_the_commit_of_the_spec_that_it_is_sent(hub):
    sent = pickle.dumps(load_spec(REPO))
    hub.main = NEW
    load_spec(REPO)  # as another program might, which moves the cache on
    hub.asked.clear()
    ModelExecutor(REPO, EngineConfig(), spec=pickle.loads(sent))
    assert f"/{REPO}/resolve/{OLD}/model.safetensors" in hub.asked
    assert all(OLD in path for path in hub.asked)


def test_a_draft_model_keeps_to_one_commit(hub, tiny_model):
    from batchline.runtime.executor import open_drafter

    target = ModelExecutor(tiny_model, EngineConfig(speculation="draft", draft_model=REPO))
    hub.main = NEW
    assert open_drafter(target).executor.files.commit() == OLD
    assert not any(NEW in path for path in hub.asked)


def test_a_mirror_that_answers_with_another_commit_is_refused(hub):
    files = ModelFiles(REPO)
    files.require("config.json")
    hub.main = NEW
    hub.faults["*"] = "only main"
    with pytest.raises(SettingError, match=f"asked for commit {OLD}, it answered with {NEW}"):
        files.find("model.safetensors")


@pytest.mark.parametrize("outage", [500, "hang up", "offline"])
@pytest.mark.parametrize("cached_by", ["us", "us, from a mirror", "hf download"])
def test_a_cached_model_runs_without_the_hub(hub, cached_by, outage, monkeypatch):
    hub.is_mirror = "mirror" in cached_by
    if cached_by == "hf download":
        snapshot_download(REPO, endpoint=constants.ENDPOINT)
    else:
        LLM(REPO)
    hub.faults["*"] = outage
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    llm = LLM(REPO)
    assert llm.tokenizer and generate(llm) == generate(hub.commits[OLD])


def test_the_simulator_and_a_commit_need_only_the_config_and_ask_once(hub):
    assert ModelFiles(REPO).commit() == OLD
    assert all(path.endswith("/config.json") for path in hub.asked)
    hub.asked.clear()
    load_spec(REPO, prefer_built_in=True)
    assert ModelFiles(REPO).commit() == OLD
    assert hub.asked == []

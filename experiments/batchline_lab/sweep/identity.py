"""A point's identity: its settings, and a digest of every input that decides its figures."""

import os
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from batchline.scheduling.loading import BUILT_IN
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_config
from batchline_lab.results.record import Config
from batchline_lab.results.versions import OWN_CODE, PRESENTATION, Inputs, digest
from batchline_lab.sweep import code, machine
from batchline_lab.sweep.encoder import tokenizer_files
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.steady_trace import trace_fingerprint
from batchline_lab.sweep.users_code import files_named, read_users_code, users_loaded_files
from batchline_lab.workloads.traces import Trace

LOAD = {"rate", "burstiness", "concurrency", "time_scale"}  # these do not change the rows read
MAX_HASHED_BYTES = 2**30  # of a checkpoint
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")


class Start(NamedTuple):
    """What a launch found when it began. Its jobs may begin hours later."""

    time: float
    own_code: dict[str, str]
    environment: Inputs  # of a real point
    variables: Inputs  # a digest of each, for users' code that reads one
    loaded_files: set[Path]

    @classmethod
    def now(cls) -> "Start":
        return cls(
            time=time.time(),
            own_code=code.own_code(),
            environment=machine.environment(),
            variables={name: digest(value) for name, value in os.environ.items()},
            loaded_files=users_loaded_files(),
        )

    @property
    def inputs(self) -> Inputs:
        return {OWN_CODE: digest(self.own_code)}


def settings_id(config: Config) -> str:
    """Return the start of a point's id, which all points with these settings share."""
    return digest({key: value for key, value in config.items() if key not in PRESENTATION})


def point_id(config: Config, inputs: Inputs) -> str:
    return settings_id(config) + digest(inputs)[:8]


def settled_inputs(point: Point, start: Start) -> Inputs:
    """Digest what is already in memory, and so cannot change while the point runs."""
    settings = point.settings
    inputs = start.inputs | code.libraries(settings.simulated)
    built_in = settings.simulated or settings.engine.random_weights
    for model in _models(point):
        config = load_config(model, prefer_built_in=built_in)
        inputs[f"the config of {model}#{built_in}"] = digest(config.fields)
    if point.trace:
        reading = digest([settings.workload.model_dump(exclude=LOAD), settings.capacity.search])
        inputs[f"the trace {settings.workload.path}#{reading}"] = _trace_digest(point.trace)
    if point.costs:
        profile = point.costs.hardware.model_dump_json()
        inputs[f"the profile {settings.hardware.path}"] = digest(profile)
    else:
        inputs |= start.environment | machine.machine()
    return inputs


def file_inputs(point: Point, start: Start) -> Inputs:
    """Digest the files that the point reads as it runs."""
    engine = point.settings.engine
    users_code = read_users_code(_users_sources(point))
    inputs = users_code.inputs
    for name in sorted(users_code.variables):
        inputs[f"the variable {name}"] = start.variables.get(name, "unset")
    if files := tokenizer_files(point):
        tokenizer = files.find("tokenizer.json")
        inputs[f"the tokenizer of {files.model}"] = digest(
            tokenizer and code.file_digest(tokenizer)
        )
    if point.settings.simulated:
        return inputs
    table = os.environ.get(machine.TUNING_TABLE)
    inputs["the tuning table"] = code.file_digest(Path(table)) if table else "none"
    if not engine.random_weights:
        for model in _models(point):
            inputs[f"the weights of {model}"] = _weights_digest(ModelFiles(model))
    return inputs


def found_by_running(point: Point, start: Start) -> Inputs:
    """Digest what a user's code turns out to use: modules by a computed name, and data files."""
    sources = _users_sources(point)
    if not sources:
        return {}
    inputs = {}
    arguments = map(str, point.settings.engine.policy_args.values())
    for path in read_users_code(sources).named_files | files_named(arguments, beside=Path()):
        if path.stat().st_mtime < start.time:  # or else it is a log that the code writes
            inputs[str(path)] = code.file_digest(path)
    for path in users_loaded_files() - start.loaded_files:
        is_as_loaded = path.stat().st_mtime < start.time
        inputs[str(path)] = code.file_digest(path) if is_as_loaded else "unknown"
    return inputs


def _users_sources(point: Point) -> list[str]:
    """Return the files and modules that the settings name."""
    engine = point.settings.engine
    sources = [str(engine.kernel_file)] if engine.kernel_file else []
    policy = str(engine.policy)
    if policy not in BUILT_IN:
        sources.append(policy.rpartition(":" if ":" in policy else ".")[0])
    return sources


def _models(point: Point) -> list[str]:
    draft = point.settings.engine.drafting_model
    return [point.settings.model.path, *([draft] if draft else [])]


def _trace_digest(trace: Trace) -> str:
    return digest([trace_fingerprint(trace), trace._replace(requests=[], account=())])


def _weights_digest(files: ModelFiles) -> str:
    if commit := files.commit():
        return commit
    folder = files.require("config.json").parent
    names = {path.name for path in folder.iterdir() if path.name.endswith(WEIGHT_SUFFIXES)}
    if named := files.read_json("config.json").get("transformers_weights"):
        names.add(str(named))
    for index in [name for name in names if name.endswith(".index.json")]:
        with files.blaming(index):  # its shards may lie in other folders
            names.update(files.read_json(index).get("weight_map", {}).values())
    states = {name: _state(folder / name) for name in names if (folder / name).is_file()}
    if sum(state.size for state in states.values()) > MAX_HASHED_BYTES:
        return digest(states)
    return digest({name: _content(folder / name, state) for name, state in states.items()})


class FileState(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # every write moves it, and no program can set it back


def _state(path: Path) -> FileState:
    status = path.stat()
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _content(path: Path, state: FileState) -> str:
    """Read a file once for each state that it is seen in."""
    return code.file_digest(path)

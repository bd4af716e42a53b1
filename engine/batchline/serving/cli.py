"""batchline-serve: an OpenAI-compatible server over Batchline's engine."""

import argparse
import json
import os
import sys
from dataclasses import fields
from functools import partial
from importlib.util import find_spec

from batchline.checks import SettingError, require_integer, require_number
from batchline.config import EngineConfig
from batchline.runtime.ranks import RankError
from batchline.runtime.ranks.worker import follow_unless_first
from batchline.spec.files import ModelFiles
from batchline.text.generation_config import read_sampling_defaults


def _optional_integer(text: str) -> int | None:
    return None if text.lower() in ("null", "none") else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="batchline-serve", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument(
        "--api-key", default=os.environ.get("BATCHLINE_API_KEY"), help="default: $BATCHLINE_API_KEY"
    )
    parser.add_argument(
        "--max-queue", type=int, default=256, help="requests that may wait; more get 429"
    )
    parser.add_argument("--max-body-bytes", type=int, default=2**20, help="larger bodies get 413")
    parser.add_argument(
        "--client-timeout",
        type=int,
        default=30,
        help="seconds that a client may stall, sending or reading",
    )
    parser.add_argument(
        "--drain-timeout",
        type=int,
        default=300,
        help="seconds that open requests get after SIGTERM",
    )
    parser.add_argument(
        "--generation-config",
        action="store_true",
        help="take sampling defaults from the model's generation_config.json",
    )
    engine = parser.add_argument_group("engine settings, as in docs/sweeps.md")
    defaults = EngineConfig()
    for field in fields(EngineConfig):
        add_flag = partial(
            engine.add_argument,
            f"--{field.name.replace('_', '-')}",
            default=getattr(defaults, field.name),
            help="default: %(default)s",
        )
        if field.type in (bool, bool | None):
            add_flag(action=argparse.BooleanOptionalAction)
        elif field.name == "policy_args":
            add_flag(type=json.loads, metavar="JSON")
        elif field.type == int | None:
            add_flag(type=_optional_integer)
        elif field.type == str | None:
            add_flag(type=str)
        else:
            add_flag(type=type(field.default))
    return parser


def _serve(options: argparse.Namespace) -> int:
    require_number("--port", options.port, 0, 65535)
    require_integer("--max-queue", options.max_queue, 0)
    require_integer("--max-body-bytes", options.max_body_bytes)
    require_integer("--client-timeout", options.client_timeout)
    require_integer("--drain-timeout", options.drain_timeout, 0)
    if options.api_key == "":
        raise SettingError(
            "--api-key is empty; leave it out, and unset BATCHLINE_API_KEY, to serve without a key"
        )
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SettingError('the server needs the `serve` extra: pip install ".[serve]"')
    from batchline.llm import LLM
    from batchline.serving.async_engine import AsyncEngine
    from batchline.serving.connections import ClientLimits
    from batchline.serving.server import Server, bind

    if options.tensor_parallel > 1:
        follow_unless_first()
    files = ModelFiles(options.model)
    defaults = read_sampling_defaults(files) if options.generation_config else None
    with bind(options.host, options.port) as listener:
        settings = {field.name: getattr(options, field.name) for field in fields(EngineConfig)}
        engine = AsyncEngine(lambda: LLM(options.model, **settings), options.max_queue)
        engine.llm.require_tokenizer()
        server = Server(
            engine,
            api_key=options.api_key,
            max_body_bytes=options.max_body_bytes,
            drain_timeout_s=options.drain_timeout,
            defaults=defaults,
            limits=ClientLimits(timeout_s=options.client_timeout),
        )
        engine.warm_up()
        listener.listen()
        address = f"http://{options.host}:{listener.getsockname()[1]}"
        backend = engine.llm.executor.backend.describe()
        print(f"Serving {options.model} with {backend}, at {address}", flush=True)
        with engine.llm:
            server.run([listener])
    return int(engine.failure is not None)


def main(argv: list[str] | None = None) -> int:
    try:
        return _serve(_parser().parse_args(argv))
    except (SettingError, RankError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1

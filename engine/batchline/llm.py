"""The engine's public face: prompts in, tokens and text out."""

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from os import PathLike
from typing import Any

from batchline.checks import SettingError
from batchline.clock import WallClock
from batchline.config import EngineConfig
from batchline.engine import Engine
from batchline.runtime.executor import ModelExecutor
from batchline.sampling_params import SamplingParams
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.policies import load_policy
from batchline.spec.files import ModelFiles
from batchline.spec.shape import built_in_config
from batchline.text.stream import TextStream
from batchline.text.tokenizer import Tokenizer, read_eos_ids

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    prompt_token_ids: Sequence[int]
    token_ids: list[int]
    text: str
    new_text: str  # the end of `text` that no earlier output of this request held
    finish_reason: str | None
    error: str | None
    logprobs: (
        list[dict[int, float]] | None
    )  # per token: its own log-probability, then the alternatives'


@dataclass
class _Open:
    request: Request
    stream: TextStream | None
    characters_sent: int = 0


class LLM:
    """`model` is a hub id or a folder, and `settings` are the fields of `EngineConfig`."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self.config, self.model = EngineConfig(**settings), str(model)
        load_policy(self.config.policy)  # refuse a bad name before the weights load
        self.executor = executor = ModelExecutor(self.model, self.config)
        self.tokenizer: Tokenizer | None = None
        self._eos_ids: frozenset[int] = frozenset()
        if not (self.config.random_weights and built_in_config(self.model)):
            files = ModelFiles(self.model)
            self.tokenizer = Tokenizer(files) if files.find("tokenizer.json") else None
            self._eos_ids = read_eos_ids(files)
        scheduler = make_scheduler(self.config, executor.num_blocks, executor.max_model_len)
        self.engine = Engine(scheduler, executor, WallClock(), executor.label)
        self._ids = count()
        self._open: dict[int, _Open] = {}
        self._ended_outside_a_step: list[Request] = []
        logging.getLogger("batchline").info(executor.backend.describe())

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """One finished output per prompt, in order. `params` is one object, or one per prompt."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = (
            [params] * len(prompts)
            if params is None or isinstance(params, SamplingParams)
            else params
        )
        if len(each) != len(prompts):
            raise SettingError(f"params holds {len(each)} entries for {len(prompts)} prompts")
        if self.has_unfinished_requests():
            raise RuntimeError(
                "generate would swallow the outputs of requests added with add_request"
            )
        finished: dict[int, RequestOutput] = {}
        try:
            ids = [self.add_request(prompt, own) for prompt, own in zip(prompts, each, strict=True)]
            while self.has_unfinished_requests():
                finished |= {
                    output.request_id: output for output in self.step() if output.finish_reason
                }
                if self.engine.scheduler.waiting and not self.engine.scheduler.running:
                    self.engine.clock.wait_until(
                        self.engine.scheduler.admission_time(more_arrivals=False)
                    )
        finally:  # after Ctrl-C the engine stays usable
            for request_id in list(self._open):
                self.abort(request_id)
        return [finished[request_id] for request_id in ids]

    def chat(
        self, messages: Sequence[Mapping[str, Any]], params: SamplingParams | None = None
    ) -> RequestOutput:
        """The next turn of one conversation, through the model's chat template."""
        return self.generate([self.require_tokenizer().encode_chat(messages)], params)[0]

    def add_request(self, prompt: Prompt, params: SamplingParams | None = None) -> int:
        """Queue a request and return its id. A rejection comes back from the next `step`."""
        params = params or SamplingParams()
        try:
            if params.stop:
                self.require_tokenizer()
            tokens, error = self.check_prompt(prompt), None
        except SettingError as cause:
            tokens, error = [], str(cause)
        stream = TextStream(self.tokenizer.decode, tokens, params.stop) if self.tokenizer else None
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else self._eos_ids)}

        def stops_at(token: int) -> bool:
            return token in stop_ids or (stream is not None and stream.add(token))

        request = Request(next(self._ids), tokens, params, self.engine.clock.now(), stops_at)
        if error:
            request.finish_reason, request.error = "rejected", error
            self._ended_outside_a_step.append(request)
        else:
            self.engine.scheduler.add(request)
        self._open[request.id] = _Open(request, stream)
        return request.id

    def step(self, more_arrivals: bool = False) -> list[RequestOutput]:
        """Run at most one step, without waiting. With `more_arrivals`, `static` holds out for a full batch."""
        updated = self._ended_outside_a_step + self.engine.scheduler.collect(
            self.engine.clock.now()
        )
        self._ended_outside_a_step = []
        if step := self.engine.step(more_arrivals):
            updated += step.updated
        return [self._report(request) for request in updated if request.id in self._open]

    def abort(self, request_id: int) -> RequestOutput | None:
        """Free the request's blocks and return its last output; None if it had already been reported finished."""
        if request_id not in self._open:
            return None
        request = self._open[request_id].request
        self.engine.scheduler.abort(request)
        return self._report(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SettingError(
                f"model {self.model!r} was loaded without a tokenizer, so it takes token ids only"
            )
        return self.tokenizer

    def check_prompt(self, prompt: Prompt) -> list[int]:
        """Its tokens, or a SettingError with the reason it would be rejected. Safe on any thread."""
        if isinstance(prompt, str):
            prompt = self.require_tokenizer().encode(prompt) if prompt else []
        try:
            tokens = [operator.index(token) for token in prompt]
        except TypeError:
            raise SettingError("a prompt must be a string or a list of token ids") from None
        vocab = self.executor.shape.vocab
        if (stray := next((token for token in tokens if not 0 <= token < vocab), None)) is not None:
            raise SettingError(f"token id {stray} is outside the vocabulary of {vocab}")
        if cause := self.engine.scheduler.rejection(len(tokens)):
            raise SettingError(cause)
        return tokens

    def _report(self, request: Request) -> RequestOutput:
        state = self._open.pop(request.id) if request.finish_reason else self._open[request.id]
        text = state.stream.text(finished=bool(request.finish_reason)) if state.stream else ""
        new_text, state.characters_sent = text[state.characters_sent :], len(text)
        logprobs = None if request.params.logprobs is None else list(request.logprobs)
        return RequestOutput(
            request.id,
            request.prompt,
            list(request.output),
            text,
            new_text,
            request.finish_reason,
            request.error,
            logprobs,
        )

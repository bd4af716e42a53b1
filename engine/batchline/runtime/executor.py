"""Runs plans on a real model."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.engine import Executed, Submission
from batchline.model.dequantised import DequantisedCheckpoint
from batchline.model.ranks import Ranks
from batchline.model.weights import Checkpoint, RandomWeights, Weights
from batchline.runtime.activation_memory import with_peak_bytes
from batchline.runtime.backends import Backend, choose_backend
from batchline.runtime.batch_builder import BatchBuilder, LastSamples
from batchline.runtime.cuda_capture import CudaCapture
from batchline.runtime.file_backend import try_on_model
from batchline.runtime.flash_attention import largest_split_batch
from batchline.runtime.graph_shapes import GraphShapes, max_graph_tokens
from batchline.runtime.graphs import Capture, Graphs
from batchline.runtime.kv_cache import count_blocks, read_memory
from batchline.runtime.paged_model import PagedModel
from batchline.runtime.prompt_scores import PromptScores, score_prompts
from batchline.runtime.sampler import Sampled, sample
from batchline.runtime.static_batch import StaticBatch
from batchline.runtime.transfers import Download
from batchline.runtime.warm_up import WarmUp
from batchline.scheduling.plan import Plan, Span, SpanResult
from batchline.scheduling.shared_prefixes import CascadeRule, cascade_rule
from batchline.spec.cache_layout import cache_layout
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec
from batchline.spec.model import ModelSpec
from batchline.spec.sharding import require_even_shards, shard
from batchline.speculation.draft_model import require_same_vocabulary


class Outcome(NamedTuple):
    sampled: Sampled | Download  # the second, of nothing, if the step samples no token
    scores: PromptScores | None = None


@dataclass(frozen=True)
class SubmittedStep:
    plan: Plan
    outcome: Outcome
    peak_activation_bytes: float

    def result(self) -> Executed:
        spans = self.plan.spans
        sampled, scores = self.outcome
        if isinstance(sampled, Download):
            sampled.read()  # or this step's time would go to the next
            results = [SpanResult()] * len(spans)
        else:
            rows = iter(sampled.read())
            results = [_take_result(span, rows) for span in spans]
        if scores:
            results = scores.added_to(results)
        return Executed(results, self.peak_activation_bytes)


def _take_result(span: Span, rows: Iterator[SpanResult]) -> SpanResult:
    if not span.guesses:
        return SpanResult() if span.sample_at is None else next(rows)
    own = list(islice(rows, len(span.sampled)))
    return SpanResult(
        tokens=[token for row in own for token in row.tokens],
        logprobs=[scores for row in own for scores in row.logprobs],
    )


def runnable_spec(model: str, config: EngineConfig) -> ModelSpec:
    spec = load_spec(model, prefer_built_in=config.random_weights)
    if lacks := spec.runtime_lacks:
        raise SettingError(f"model {model!r} can only be simulated: the runtime lacks {lacks}")
    require_even_shards(spec, config.tensor_parallel)
    return spec


class ModelExecutor:
    """Runs one rank's share of the model that `spec` describes.

    Several ranks pass their connection's `capture`, so that it can destroy the graphs.
    """

    def __init__(
        self,
        model: str,
        config: EngineConfig,
        backend: Backend | None = None,
        ranks: Ranks | None = None,
        spec: ModelSpec | None = None,
        capture: Capture | None = None,
    ) -> None:
        self.config = config
        self.spec = spec or runnable_spec(model, config)
        self.files = ModelFiles(*self.spec.source or (model,))  # of the commit that the spec is
        self.backend = backend or choose_backend(config)
        if config.drafts_trees and not self.backend.runs_trees:
            raise SettingError(
                f"draft_branches={config.draft_branches} needs tree masks, "
                f"which backend={self.backend.name} lacks"
            )
        self.draft_spec: ModelSpec | None = None
        if config.drafting_model:
            draft = runnable_spec(config.drafting_model, replace(config, tensor_parallel=1))
            require_same_vocabulary(self.spec, draft)
            self.draft_spec = replace(draft, vocab=self.spec.vocab, stored_vocab=draft.vocab)
        self._ranks = ranks or Ranks()
        own_share = shard(self.spec, self._ranks.count)
        if file := self.backend.file:
            try_on_model(file, own_share, config, self.backend.dtype, self.backend.device)
        self.max_model_len = self.spec.usable_context(config.max_model_len)
        memory = read_memory(self.backend.device, self._ranks.count)
        fitting = count_blocks(own_share, config, self.backend.dtype, memory, self.draft_spec)
        self.num_blocks = self._ranks.least(fitting)
        self.layout = cache_layout(self.spec, config.frees_blocks)
        self._layer_groups = len(self.layout.windows)
        self.model = PagedModel(
            spec=self.spec,
            weights=self._open_weights(),
            backend=self.backend,
            config=config,
            num_blocks=self.num_blocks,
            layout=self.layout,
            ranks=self._ranks,
        )
        self.batches = BatchBuilder(
            block_size=config.block_size,
            device=self.backend.device,
            routing=self.backend.routing,
            cascade=self._cascade_rule() if config.cascade else None,
            layer_groups=self._layer_groups,
        )
        self._last_samples: LastSamples | None = None
        self._longest = min(self.max_model_len, self.num_blocks * config.block_size)
        if self.layout.layers_that_free:  # then a request can be longer than the pool
            self._longest = self.max_model_len
        self._most_tokens = min(config.chunk_size or sys.maxsize, config.slots * self._longest)
        self.graphs: Graphs | None = None
        if config.cuda_graphs and self.backend.on_gpu and self.backend.name != "reference":
            self._use_graphs(capture or CudaCapture(), self._largest_batch_split_by_width())
        self._ranks.least(0)  # returns when every rank has loaded

    def use_graphs(self, capture: Capture, narrow_up_to: int = 0) -> Graphs:
        return self._use_graphs(capture, narrow_up_to)

    def _use_graphs(self, capture: Capture, narrow_up_to: int) -> Graphs:
        graph_tokens = max_graph_tokens(
            spec=shard(self.spec, self._ranks.count),
            element_bytes=self.backend.dtype.itemsize,
            longest=self._longest,
        )
        mixed_tokens = min(self._most_tokens, graph_tokens)
        shapes = GraphShapes(
            max_seqs=self.config.slots,
            max_mixed_tokens=mixed_tokens if self.backend.graphs_prefills else 0,
            table_width=-(-self._longest // self.config.block_size),
            narrow_up_to=narrow_up_to,
            cascade=self.config.cascade and self.backend.name == "triton",
            guesses=self.config.guess_room is not None,
        )
        self.graphs = Graphs(
            forward=self.model.forward,
            shapes=shapes,
            static=StaticBatch(
                shapes=shapes,
                one_launch=self.backend.routing.one_launch,
                device=self.backend.device,
                layer_groups=self._layer_groups,
                trees=self.config.drafts_trees,
            ),
            capture=capture,
            ranks=self._ranks,
        )
        return self.graphs

    def submit(self, plan: Plan) -> Submission:
        """On a GPU this only queues the work. A CPU has done it when this returns."""
        if self.config.measure_activations or self.backend.on_gpu:
            outcome, peak_bytes = with_peak_bytes(lambda: self._launch(plan), self.backend.device)
            return SubmittedStep(plan, outcome, peak_bytes)
        return SubmittedStep(plan, self._launch(plan), math.nan)

    def close(self) -> None:
        """Ends the other ranks, if there are any."""

    @contextmanager
    def label(self, name: str) -> Iterator[None]:
        """With `profiler_ranges`, a named range for torch.profiler and for Nsight Systems."""
        with ExitStack() as ranges:
            if self.config.profiler_ranges:
                ranges.enter_context(torch.profiler.record_function(name))
                if self.backend.on_gpu:
                    ranges.enter_context(torch.cuda.nvtx.range(name))
            yield

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph, before any request holds a block."""
        if self.backend.gpu_stand_in:
            return
        warm_up = WarmUp(
            block_size=self.config.block_size,
            num_blocks=self.num_blocks * self._layer_groups,
            longest=self._longest,
            most_tokens=self._most_tokens,
            vocab=self.spec.vocab,
            layer_groups=self._layer_groups,
            trees=self.config.drafts_trees,
        )
        graphs = self.graphs
        rule = self.batches.cascade
        self.graphs = None  # a step that no graph fits needs the eager forms
        try:
            self._run_on_zeros(list(warm_up.kernel_plans()))
            if rule:  # so that small steps reach its kernels and graphs
                self.batches.cascade = rule._replace(least_saved_keys=0)
                self._run_on_zeros(list(warm_up.cascade_plans(self.config.slots)))
            self.graphs = graphs
            if graphs:
                self._run_on_zeros(list(warm_up.graph_plans(graphs.shapes)))
        finally:
            self.graphs = graphs
            self.batches.cascade = rule

    def _cascade_rule(self) -> CascadeRule:
        return cascade_rule(
            block_size=self.config.block_size,
            windows=[layer.attention.window for layer in self.spec.layers],
            bytes_per_key=2 * self.model.attentions[0].cache.k[0, 0].nbytes,
            on_gpu=self.backend.on_gpu,
            layer_groups=self._layer_groups,
        )

    def _run_on_zeros(self, plans: list[Plan]) -> None:
        blocks = [block for plan in plans for span in plan.spans for block in span.blocks]
        self.model.zero_first_blocks(max(blocks) + 1)
        for plan in plans:
            SubmittedStep(plan, self._launch(plan), math.nan).result()

    def _largest_batch_split_by_width(self) -> int:
        """Zero for our own kernels, which split by the true lengths."""
        if self.backend.name != "flash":
            return 0
        kv_heads = min(attention.cache.k.shape[2] for attention in self.model.attentions)
        sms = torch.cuda.get_device_properties(self.backend.device).multi_processor_count
        return largest_split_batch(kv_heads, sms)

    def _open_weights(self) -> Weights:
        if self.config.random_weights:
            return RandomWeights(self.config.seed, self.backend.dtype, self.backend.device)
        # These come first, so that a cache which has the weights is whole when it is used offline.
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            self.files.find(name)
        return DequantisedCheckpoint(Checkpoint(self.files), self.spec)

    @torch.inference_mode()
    def _launch(self, plan: Plan) -> Outcome:
        sampling = [span for span in plan.spans if span.sample_at is not None]
        scoring = any(map(attrgetter("targets"), plan.spans))
        batch = self.batches.build(plan.spans, self._last_samples, scoring)
        if not scoring:
            return Outcome(self._sample((self.graphs or self.model).forward(batch), sampling))
        hidden = self.model.forward(batch)  # a graph returns at most a row a sequence
        sampled_rows = sum(len(span.sampled) for span in sampling)
        scores = score_prompts(
            hidden=hidden[sampled_rows:],
            spans=plan.spans,
            head=self.model.decoder.head,
            vocab=self.spec.vocab,
            slots=min(self.config.slots, self.num_blocks),
        )
        return Outcome(self._sample(hidden[:sampled_rows], sampling), scores)

    def _sample(self, hidden: Tensor, sampling: list[Span]) -> Sampled | Download:
        if not sampling:
            return Download(hidden)
        sampled = sample(self.model.decoder.head(hidden), sampling, self.config.seed)
        self._last_samples = LastSamples(sampled.tokens, [span.request_id for span in sampling])
        return sampled

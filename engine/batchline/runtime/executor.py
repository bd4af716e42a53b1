"""Runs plans on a real model."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.engine import Executed, Submission
from batchline.model.decoder import Decoder
from batchline.model.dequantised import DequantisedCheckpoint
from batchline.model.loader import Loader
from batchline.model.operations import Ranks
from batchline.model.weights import RandomWeights, Weights
from batchline.runtime.backends import choose_backend
from batchline.runtime.backends.base import Backend
from batchline.runtime.batch import BatchBuilder, LastSamples
from batchline.runtime.device import Download, read_memory, with_peak_bytes
from batchline.runtime.graphs.runner import Capture, CudaCapture, GraphRunner
from batchline.runtime.graphs.shapes import GraphShapes, max_graph_tokens
from batchline.runtime.graphs.static_batch import StaticBatch
from batchline.runtime.kv_cache import QUANTISED_DTYPES, count_blocks
from batchline.runtime.paged_model import PagedModel
from batchline.runtime.sampling.sampler import PromptScores, Sampled, sample, score_prompts
from batchline.runtime.warm_up import WarmUp
from batchline.scheduling.plan import Plan, Span, SpanResult
from batchline.scheduling.shared_prefixes import CascadeRule, cascade_rule
from batchline.sparse.selector import Rules
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec
from batchline.spec.memory import NO_RULE, cache_layout
from batchline.spec.model import ModelSpec, require_even_shards, shard
from batchline.speculation.drafters import ModelDrafter, NgramDrafter, require_same_vocabulary
from batchline.speculation.trees import Drafter


class SubmittedStep(NamedTuple):
    plan: Plan
    sampled: Sampled | Download  # the second, of nothing, if the step samples no token
    scores: PromptScores | None = None
    peak_activation_bytes: float = math.nan

    def result(self) -> Executed:
        spans = self.plan.spans
        if isinstance(self.sampled, Download):
            self.sampled.read()  # or this step's time would go to the next
            results = [SpanResult()] * len(spans)
        else:
            rows = iter(self.sampled.read())
            results = [_take_result(span, rows) for span in spans]
        if self.scores:
            results = self.scores.added_to(results)
        return Executed(results, self.peak_activation_bytes)


def _take_result(span: Span, rows: Iterator[SpanResult]) -> SpanResult:
    if not span.drafts:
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
    chosen_for = [layer.attention for layer in spec.layers if layer.attention.window is None]
    if config.is_sparse and any(each.kv_heads < config.tensor_parallel for each in chosen_for):
        raise SettingError(
            "sparse needs a tensor_parallel of at most the model's KV heads: "
            "ranks that share one would choose different blocks for it"
        )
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
        self.draft_spec: ModelSpec | None = None
        if config.drafting_model:
            draft = runnable_spec(config.drafting_model, replace(config, tensor_parallel=1))
            require_same_vocabulary(self.spec, draft)
            self.draft_spec = replace(draft, vocab=self.spec.vocab, stored_vocab=draft.vocab)
        self._ranks = ranks or Ranks()
        self._share = shard(self.spec, self._ranks.count)
        for share in filter(None, (self._share, self.draft_spec)):
            self.backend.check_model(share)
        self.max_model_len = self.spec.usable_context(config.max_model_len)
        self.layout = cache_layout(self._share, config.frees_blocks)
        rules = None
        if config.is_sparse:
            rules = Rules(config, self._share, self.backend.dtype, self.backend.device)
        memory = read_memory(self.backend.device, self._ranks.count)
        fitting = count_blocks(
            spec=self._share,
            config=config,
            dtype=self.backend.dtype,
            memory=memory,
            draft=self.draft_spec,
            rule=rules.bytes_needed(self.layout, self.max_model_len) if rules else NO_RULE,
        )
        self.num_blocks = self._ranks.all_reduce_min(fitting)
        self._layer_groups = len(self.layout.windows)
        loader = Loader(
            weights=self._open_weights(),
            operations=self.backend.operations,
            device=self.backend.device,
            dtype=self.backend.dtype,
            ranks=self._ranks,
        )
        decoder = Decoder(self.spec, loader)
        self.model = PagedModel(decoder, self.backend, self.layout, self.num_blocks, rules)
        latent = self._share.latent_attention
        self._min_expanding_tokens = latent.min_expanding_tokens if latent else None
        self.batches = BatchBuilder(
            block_size=config.block_size,
            device=self.backend.device,
            routing=self.backend.routing._replace(min_expanding_tokens=self._min_expanding_tokens),
            cascade=self._cascade_rule() if config.cascade else None,
            tables=self.layout.tables,
        )
        self._last_samples: LastSamples | None = None
        self._max_seq_len = min(self.max_model_len, self.num_blocks * config.block_size)
        if self.layout.layers_that_free:  # then a request can be longer than the pool
            self._max_seq_len = self.max_model_len
        self._max_step_tokens = min(
            config.chunk_size or sys.maxsize, config.slots * self._max_seq_len
        )
        self.graphs: GraphRunner | None = None
        if config.cuda_graphs and self.backend.on_gpu and self.backend.supports.decode_graphs:
            ModelExecutor.use_graphs(self, capture or CudaCapture())  # on this rank alone
        self._ranks.all_reduce_min(0)  # returns when every rank has loaded

    def use_graphs(self, capture: Capture) -> GraphRunner:
        """Run every later step that fits through a graph, which `capture` makes."""
        graph_tokens = max_graph_tokens(self._share, self.backend.dtype.itemsize, self._max_seq_len)
        mixed_tokens = min(self._max_step_tokens, graph_tokens)
        narrow_up_to = self.backend.max_width_split_batch(self._share)
        if self.config.is_sparse:  # a rule's work follows the table's width, so no table is wide
            mixed_tokens = 0
            narrow_up_to = self.config.slots
        shapes = GraphShapes(
            max_seqs=self.config.slots,
            max_mixed_tokens=mixed_tokens if self.backend.supports.all_graphs else 0,
            table_width=-(-self._max_seq_len // self.config.block_size),
            narrow_up_to=narrow_up_to,
            cascade=self.config.cascade and self.backend.supports.all_graphs,
            speculates=self.config.speculation != "none",
        )
        static = StaticBatch(
            shapes=shapes,
            one_launch=self.backend.routing.one_launch,
            device=self.backend.device,
            layer_groups=len(self.layout.tables),
            trees=self.config.drafts_trees,
        )
        self.graphs = GraphRunner(self.model.forward, shapes, static, capture, self._ranks)
        return self.graphs

    def submit(self, plan: Plan) -> Submission:
        """Run a step. On a GPU this only queues the work; a CPU has done it on return."""
        if self.config.measure_activations or self.backend.on_gpu:
            step, peak_bytes = with_peak_bytes(lambda: self._launch(plan), self.backend.device)
            return step._replace(peak_activation_bytes=peak_bytes)
        return self._launch(plan)

    def close(self) -> None:
        """End the other ranks, if there are any."""

    @contextmanager
    def label(self, name: str) -> Iterator[None]:
        """Mark a named range for torch.profiler and Nsight Systems, if `profiler_ranges` is on."""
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
            max_seq_len=self._max_seq_len,
            max_step_tokens=self._max_step_tokens,
            vocab=self.spec.vocab,
            layer_groups=self._layer_groups,
            trees=self.config.drafts_trees,
            min_expanding_tokens=self._min_expanding_tokens,
        )
        graphs = self.graphs
        rule = self.batches.cascade
        self.graphs = None  # a step that no graph fits needs the eager forms
        try:
            self._run_on_zeros(list(warm_up.kernel_plans()))
            if rule:  # so that small steps reach its kernels and graphs
                self.batches.cascade = rule._replace(min_saved_keys=0)
                self._run_on_zeros(list(warm_up.cascade_plans(self.config.slots)))
            self.graphs = graphs
            if graphs:
                self._run_on_zeros(list(warm_up.graph_plans(graphs.shapes)))
        finally:
            self.graphs = graphs
            self.batches.cascade = rule

    def _cascade_rule(self) -> CascadeRule:
        stored = QUANTISED_DTYPES.get(self.config.kv_dtype, self.backend.dtype)
        return cascade_rule(
            block_size=self.config.block_size,
            windows=[layer.attention.window for layer in self.spec.layers],
            bytes_per_key=self._share.layers[0].attention.cache.elements_per_token
            * stored.itemsize,
            on_gpu=self.backend.on_gpu,
            layer_groups=self._layer_groups,
        )

    def _run_on_zeros(self, plans: list[Plan]) -> None:
        blocks = [block for plan in plans for span in plan.spans for block in span.blocks]
        self.model.zero_first_blocks(max(blocks) + 1)
        for plan in plans:
            self._launch(plan).result()

    def _open_weights(self) -> Weights:
        if self.config.random_weights:
            return RandomWeights(self.config.seed, self.backend.dtype, self.backend.device)
        # These come first, so that a cache which has the weights is whole when it is used offline.
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            self.files.find(name)
        return DequantisedCheckpoint(self.files, self.spec)

    @torch.inference_mode()
    def _launch(self, plan: Plan) -> SubmittedStep:
        sampling = [span for span in plan.spans if span.sample_at is not None]
        scoring = any(map(attrgetter("targets"), plan.spans))
        batch = self.batches.build(plan.spans, self._last_samples, scoring)
        if not scoring:
            hidden = (self.graphs or self.model).forward(batch)
            return SubmittedStep(plan, self._sample(hidden, sampling))
        hidden = self.model.forward(batch)  # a graph returns at most a row a sequence
        sampled_rows = sum(len(span.sampled) for span in sampling)
        scores = score_prompts(
            hidden=hidden[sampled_rows:],
            spans=plan.spans,
            head=self.model.decoder.head,
            vocab=self.spec.vocab,
            slots=min(self.config.slots, self.num_blocks),
        )
        return SubmittedStep(plan, self._sample(hidden[:sampled_rows], sampling), scores)

    def _sample(self, hidden: Tensor, sampling: list[Span]) -> Sampled | Download:
        if not sampling:
            return Download(hidden)
        sampled = sample(self.model.decoder.head(hidden), sampling, self.config.seed)
        self._last_samples = LastSamples(sampled.tokens, [span.request_id for span in sampling])
        return sampled


def open_drafter(target: ModelExecutor) -> Drafter | None:
    config = target.config
    if config.speculation == "none":
        return None
    if not (config.drafting_model and target.draft_spec):
        return NgramDrafter(config.draft_branches)
    own_config = replace(
        config,
        speculation="ngram",  # its own steps hold trees too, but no third model drafts them
        free_behind_window=False,
        num_blocks=target.num_blocks,
        max_model_len=min(target.max_model_len, target.draft_spec.context),
        tensor_parallel=1,  # it is small, so rank 0 holds all of it
        measure_activations=False,
    )
    executor = ModelExecutor(
        config.drafting_model, own_config, target.backend, spec=target.draft_spec
    )
    return ModelDrafter(executor, config.draft_branches)


def warm_up(target: ModelExecutor, drafter: Drafter | None) -> None:
    target.warm_up()
    if isinstance(drafter, ModelDrafter) and isinstance(drafter.executor, ModelExecutor):
        drafter.executor.warm_up()

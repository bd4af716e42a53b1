import math
import random
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchline import SamplingParams
from batchline.runtime.device import with_peak_bytes
from batchline.runtime.sampling import draws, sampler
from batchline.runtime.sampling.draws import Row
from batchline.runtime.sampling.sampler import row_after, sample
from batchline.scheduling import Request
from batchline.scheduling.plan import synthetic_span
from batchline_kernels.layer_reference import exponential_noise, random_bits

KINDS = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0.7},
    {"top_k": 5, "logprobs": 0},
    {"top_k": 300, "top_p": 0.8},
    {"top_k": 1500, "temperature": 3},
    {"top_p": 0.9, "logprobs": 20},
]
FILTERS = [{}, {"top_k": 3}, {"top_p": 0.9}]


def seeded_rows(count, kinds):
    return [Row(SamplingParams(**kinds[seed % len(kinds)]), (seed,), 0) for seed in range(count)]


def tied_logits(rows, vocab, dtype=torch.bfloat16):
    """In steps of a half, so that most ranks tie."""
    normal = torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))
    return ((normal * 3).round() / 2).to(dtype)


def tokens_of(logits, rows):
    return sampler.sample_rows(torch.as_tensor(logits).expand(len(rows), -1), rows).tokens


def assert_counts_fit(cells, probabilities):
    """Chi-squared, within four and a half of its standard deviations."""
    expected = probabilities.flatten() * cells.numel()
    counts = torch.bincount(cells.flatten(), minlength=len(expected))
    freedom = len(expected) - 1
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert abs(statistic - freedom) < 4.5 * math.sqrt(2 * freedom)


def sample_repeatedly(probabilities, rows, **params):
    spans = [Request(index, [0], SamplingParams(**params)).schedule(1) for index in range(rows)]
    logits = torch.tensor(probabilities).log().expand(rows, -1)
    return sample(logits, spans, engine_seed=0).read()


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"temperature": 1e-5}, [1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"temperature": 1e300, "top_k": 2}, [1, 1, 0, 0]),
        ({"top_k": 2**70}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 3, "top_p": 0.82}, [0.5, 0.3, 0, 0]),
        ({"top_p": 1 - 1e-16}, [0.5, 0.3, 0.15, 0.05]),
    ],
    ids=str,
)
def test_sampled_frequencies(params, weights):
    results = sample_repeatedly([0.5, 0.3, 0.15, 0.05], 3000, **params)
    counts = Counter(result.tokens[0] for result in results)
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(weights[token] for token in counts)


def test_logprobs_are_the_models_own_with_alternatives():
    (result,) = sample_repeatedly([0.2, 0.5, 0.3], 1, temperature=0.1, top_k=1, logprobs=2)
    assert list(result.logprobs) == [pytest.approx({1: math.log(0.5), 2: math.log(0.3)})]


@pytest.mark.parametrize(
    "params", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-50}, {"top_p": 5e-324, "top_k": 9}]
)
def test_the_narrowest_filters_equal_greedy_where_logits_tie(params):
    logits = tied_logits(32, 2000).clamp(max=3)
    assert torch.equal(tokens_of(logits, seeded_rows(32, [params])), logits.argmax(-1))


@pytest.mark.parametrize(
    ("logits", "params", "kept"),
    [
        ([1.0, 2, 1, 1, 2], {"top_k": 3}, {0, 1, 4}),
        ([-0.0, 0.0, -0.0, 0.0], {"top_k": 2}, {0, 1}),
        ([7.0] * 10, {"top_p": 0.3}, {0, 1, 2}),
        ([7.0] * 2000, {"top_p": 0.002}, {0, 1, 2, 3}),
        ([3e4, 0, 3e4], {"temperature": 1e-5}, {0, 2}),
        ([-math.inf, 1, -math.inf, 0], {"temperature": 10**400}, {1, 3}),
        ([-math.inf, 1, -math.inf, 0], {"top_k": 3}, {1, 3}),
    ],
)
def test_which_tokens_can_be_drawn(logits, params, kept):
    assert set(tokens_of(logits, seeded_rows(100, [params])).tolist()) == kept


@pytest.mark.parametrize("logits", [[0, math.inf, 1, 2], [0, 1, math.nan, 2], [-math.inf] * 4])
def test_a_row_with_no_distribution_is_greedy(logits):
    assert (tokens_of(logits, seeded_rows(9, FILTERS)) == torch.tensor(logits).argmax()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_batch_equals_a_plain_stable_sort_of_each_row(dtype):
    rows = seeded_rows(70, KINDS[2:])
    logits = tied_logits(len(rows), 2000, dtype)
    expected = []
    for row, line in zip(rows, logits, strict=True):
        ranked, ids = line.double().sort(descending=True, stable=True)
        shares = (ranked[: row.params.top_k] / row.params.temperature).softmax(0)
        shares = shares[shares.cumsum(0) - shares < row.params.top_p]
        key = torch.frombuffer(bytearray(row.noise_key()), dtype=torch.int32)
        waits = exponential_noise(random_bits(key[None], ids[: len(shares)].int()))
        expected.append(ids[(shares / waits).argmax()].item())
    assert tokens_of(logits, rows).tolist() == expected


@pytest.mark.parametrize("kinds", [KINDS, KINDS[:2]], ids=["mixed", "greedy"])
def test_a_row_gives_the_same_result_whatever_it_is_batched_with(kinds):
    rows = seeded_rows(28, kinds)
    logits = tied_logits(len(rows), 2003, torch.float32)
    alone = [sampler.sample_rows(logits[[i]], [row]).read()[0] for i, row in enumerate(rows)]
    for size in (2, 5, 13, 28):
        batch = random.Random(size).sample(range(len(rows)), size)
        given = logits[batch]
        together = sampler.sample_rows(given, [rows[index] for index in batch]).read()
        assert together == [alone[index] for index in batch]
        assert torch.equal(given, logits[batch])


def test_rows_scored_only_for_lying_between_report_nothing(monkeypatch):
    rows = seeded_rows(7, KINDS[:2])
    logits = tied_logits(7, 50)
    expected = sampler.sample_rows(logits, rows).read()
    select = sampler._select_without_upload
    as_on_a_gpu = Mock(side_effect=lambda rows, _: select(rows, torch.device("cuda")))
    monkeypatch.setattr(sampler, "_select_without_upload", as_on_a_gpu)
    sampled = sampler.sample_rows(logits, rows)
    assert list(sampled.alternatives) == [1, 2, 3, 4, 5]
    assert sampled.read() == expected


def test_the_triton_gumbel_max_gives_the_same_results(monkeypatch):
    from batchline_kernels.gpu.layers.gumbel_max import gumbel_max

    rows = seeded_rows(14, KINDS)
    logits = tied_logits(14, 2500)
    expected = tokens_of(logits, rows)
    monkeypatch.setattr(draws, "_gumbel_max_for", lambda device: gumbel_max)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert torch.equal(tokens_of(logits.to(device), rows).cpu(), expected)


def test_any_integer_is_a_seed_of_its_own():
    seeds = [0, 1, -1, 2**32, 2**64, 2**64 + 1, -(2**64), 10**5000]
    spans = [Request(0, [0], SamplingParams(seed=seed)).schedule(1) for seed in seeds]
    tokens = sample(torch.zeros(len(seeds), 50_000), spans, engine_seed=0).tokens
    assert len(tokens.unique()) == len(seeds)


def test_each_position_of_a_span_has_the_noise_of_its_own_step():
    span = synthetic_span(10, 3)._replace(prompt_length=5)
    later = synthetic_span(12, 1)._replace(prompt_length=5)
    keys = [row_after(span, index, engine_seed=0).noise_key() for index in range(3)]
    assert len(set(keys)) == 3
    assert keys[2] == row_after(later, 0, engine_seed=0).noise_key()
    assert keys[2] != row_after(later, 0, engine_seed=1).noise_key()


def test_the_distribution_over_many_tokens():
    logits = torch.linspace(-2, 2, 200)
    tokens = tokens_of(logits, seeded_rows(20_000, [{"temperature": 1.3}]))
    assert_counts_fit(tokens, (logits / 1.3).softmax(0))


@pytest.mark.parametrize(
    "name_noise",
    [lambda n: ((7,), n), lambda n: ((n,), 0), lambda n: ((0, n), 0), lambda n: ((n,), 20_000 - n)],
    ids=["positions", "seeds", "requests", "diagonal"],
)
def test_neighbouring_draws_are_independent(name_noise):
    params = SamplingParams()
    tokens = tokens_of([0.0] * 12, [Row(params, *name_noise(n)) for n in range(20_000)])
    assert_counts_fit(tokens[::2] * 12 + tokens[1::2], torch.full((144,), 1 / 144))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        shape = getattr(args[0], "shape", None)
        self.seen.append((function.overloadpacket.__name__, shape))
        return function(*args, **(kwargs or {}))


@pytest.fixture
def trace(monkeypatch):
    """Samples on the meta device, where reading any value raises."""
    monkeypatch.setattr(
        "batchline.runtime.device._host_buffer",
        lambda length, pinned: torch.empty(length, dtype=torch.int32),
    )

    def run(rows):
        monkeypatch.setattr(sampler, "Download", Mock())
        logits = torch.empty(len(rows), 128_256, dtype=torch.bfloat16, device="meta")
        with Operations() as operations:
            tokens = sampler.sample_rows(logits, rows).tokens
        assert tokens.shape == (len(rows),)
        assert sampler.Download.call_count == 1
        sampler.Download.return_value.read.assert_not_called()
        return operations.seen

    return run


@pytest.mark.parametrize(("kinds", "uploads"), [(KINDS, 1), (KINDS[:1], 0), (KINDS[:2], 0)])
def test_operations_and_copies_do_not_grow_with_the_batch(trace, monkeypatch, kinds, uploads):
    monkeypatch.setattr(sampler, "upload", Mock(wraps=sampler.upload))
    few, many = ([name for name, _ in trace(seeded_rows(count, kinds))] for count in (14, 256))
    assert few == many
    assert sampler.upload.call_count == 2 * uploads


def test_a_row_pays_only_for_its_own_settings(trace):
    kinds = [{"top_p": 0.9}, {"top_k": 40}, {}, {}, {"logprobs": 1}, *[{"temperature": 0}] * 59]
    seen = trace(seeded_rows(64, kinds))
    assert [shape[0] for name, shape in seen if name in ("sort", "topk")] == [1, 1, 1]
    on_every_logit = {name for name, shape in seen if shape == (64, 128_256)}
    assert on_every_logit == {"max", "index_select"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("params", [*FILTERS, {"top_p": 0.9, "logprobs": 20}], ids=str)
def test_peak_bytes_for_each_logit(dtype, params):
    logits = tied_logits(8, 20_000, dtype)
    rows = seeded_rows(8, [params])
    _, peak = with_peak_bytes(lambda: sampler.sample_rows(logits, rows), logits.device)
    assert peak / logits.numel() < 21

import math
from collections import Counter

import pytest
import torch

from batchline import SamplingParams
from batchline.runtime.sampler import sample
from batchline.scheduling import Request


def sample_rows(probabilities, rows, **params):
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
    ],
    ids=str,
)
def test_sampled_frequencies(params, weights):
    results = sample_rows([0.5, 0.3, 0.15, 0.05], 3000, **params)
    counts = Counter(result.tokens[0] for result in results)
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(weights[token] for token in counts)


def test_logprobs_are_the_models_own_with_alternatives():
    (result,) = sample_rows([0.2, 0.5, 0.3], 1, temperature=0.1, top_k=1, logprobs=2)
    assert list(result.logprobs) == [pytest.approx({1: math.log(0.5), 2: math.log(0.3)})]

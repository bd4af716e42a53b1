"""A few greedy tokens for a few prompts, from any engine settings."""

from batchline import LLM, SamplingParams
from support.tiny_models import random_prompts

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
PROMPTS = random_prompts(5, 30, 17, 1, 30)


def generate(model, params=GREEDY, prompts=PROMPTS, backend="cpu", **settings):
    llm = model if isinstance(model, LLM) else LLM(model, backend=backend, **settings)
    return [output.token_ids for output in llm.generate(prompts, params)]

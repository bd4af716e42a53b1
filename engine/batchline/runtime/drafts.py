"""The drafter that an engine's settings ask for."""

from dataclasses import replace

from batchline.runtime.executor import ModelExecutor
from batchline.speculation.draft_model import ModelDrafter
from batchline.speculation.drafter import Drafter
from batchline.speculation.ngram import NgramDrafter


def open_drafter(target: ModelExecutor) -> Drafter | None:
    config = target.config
    if config.speculation == "none":
        return None
    if not (config.drafting_model and target.draft_spec):
        return NgramDrafter(config.draft_branches)
    own_config = replace(
        config,
        speculation="ngram",  # its own steps hold trees too, but no third model guesses them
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

import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from batchline_kernels.gpu.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:  # thread pools that spin would fight over the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ["WANDB_MODE"] = "offline"
os.environ["BATCHLINE_ALLOW_BUSY"] = "1"  # no test is timed, and they run side by side

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis mixes in literals from whichever of our modules are loaded, so its cases would follow
# the test order. It has no setting for this.
providers.is_local_module_file = lambda path: False


def pytest_collection_finish():
    gc.freeze()  # so that the collections between engines skip all that importing has made


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """Real sweeps take turns through a lock file there, and no test is timed."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("t"))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("BATCHLINE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data is not here: see docs/data.md")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama of random weights and a byte-level tokenizer."""
    from support.tiny_models import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))

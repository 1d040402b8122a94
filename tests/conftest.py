"""Global test settings, and fixtures for very small networks."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

# No test may depend on a download, not even on one that is in this machine's cache.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).with_name("no such cache"))}
# pytest's workers already fill the cores. A test that needs a process pool asks for one.
os.environ |= {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

E2E_DIRECTORY = Path(__file__).with_name("e2e")
SLOW_FILES = {
    "test_simulated_study",
    "test_installed_demo",
    "test_documented_commands",
    "test_interval_coverage",
}
# Sample sizes that no setting controls, and that would dominate a tiny study's run time.
SMALL_SAMPLE_SIZES = {
    "histoslam.evaluation.resampling.EQUAL_BAG_DRAW_COUNT": 2,
    "histoslam.synthesis.projected_gan.FIT_BATCHES": 10,
    "histoslam.synthesis.privacy.AUDIT_TILES": 200,
}


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that the workers finish at about the same time."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which would scan them repeatedly."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Patch in small sample sizes and blank figures and, outside `e2e/`, forbid starting a kernel.

    The patches also apply to shared fixtures, but not to kernels or subprocesses.
    """
    from support.figures import save_blank_figure

    with ExitStack() as patches:
        for name, value in SMALL_SAMPLE_SIZES.items():
            patches.enter_context(patch(name, value))
        if not item.get_closest_marker("renders_figures"):
            patches.enter_context(patch("matplotlib.figure.Figure.savefig", save_blank_figure))
        if not item.path.is_relative_to(E2E_DIRECTORY):
            error = AssertionError("A test that starts a kernel belongs in tests/e2e.")
            patches.enter_context(patch("papermill.execute_notebook", side_effect=error))
        return (yield)


def write_random_weights(directory, architecture):
    """Write seeded random weights for timm's `architecture`, and return the path of the file."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    path = directory / f"{architecture}.safetensors"
    safetensors.torch.save_file(timm.create_model(architecture).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def encoder_weights(tmp_path_factory):
    """The weights of a very small random network, which is enough to distinguish colors."""
    return write_random_weights(tmp_path_factory.mktemp("weights"), "test_resnet")


@pytest.fixture(scope="session")
def training_config(encoder_weights):
    """A [training] section that uses `encoder_weights`."""
    encoder = f"encoder = 'test_resnet'\nweights = '{encoder_weights}'"
    return f"[training]\n{encoder}\ninput_px = 32\nhead_c = 1\n"


@pytest.fixture(scope="session")
def synthesis_config(tmp_path_factory, encoder_weights):
    """A [synthesis] section that trains in seconds. Fidelity is measured by a second small network."""
    fidelity_weights = write_random_weights(tmp_path_factory.mktemp("weights"), "test_convnext")
    return f"""
        [synthesis]
        targets = ["msi"]
        image_px = 32
        sizes = [20, 60]
        seeds = 2
        precision = "float32"
        [synthesis.fidelity]
        encoder = 'test_convnext'
        weights = '{fidelity_weights}'
        input_px = 32
        samples = 40
        [synthesis.classifier]
        encoder = 'test_resnet'
        weights = '{encoder_weights}'
        input_px = 32
        finetune = {{ epochs = 3, batch_size = 16, learning_rate = 3e-3 }}
        [synthesis.default]
        encoder = 'test_resnet'
        weights = '{encoder_weights}'
        width = 8
        batch_size = 8
        iterations = 60
    """

"""An edit to a library module invalidates the stages and caches that depend on it, and no others."""

import shutil
import sys
from contextlib import contextmanager
from importlib import import_module

import nbformat

from histoslam.utils.source_hash import PACKAGE_DIRECTORY
from support.runner_studies import MINIMAL_EVALUATION
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort


def remove_project_modules():
    """Remove the modules of `histoslam` and `support` from `sys.modules`, and return them by name."""
    names = [name for name in sys.modules if name.partition(".")[0] in ("histoslam", "support")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def isolate_imports():
    """Import histoslam anew inside the block, as a new process does, without importing torch again."""
    original_modules = remove_project_modules()
    try:
        yield
    finally:
        remove_project_modules()
        sys.modules.update(original_modules)


def execute_in_isolation(source, executed, parameters):
    """A stage depends on the modules that are loaded when it saves, which must not include the runner."""
    notebook = import_module("histoslam.pipeline.runner").read_study_notebook(source)
    with isolate_imports():
        import_module("support.notebooks").run_notebook(notebook, parameters)
    executed.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, executed)


def run_in_isolation(directory, goal):
    with isolate_imports():
        return import_module("support.executors").run_goal(directory, goal, executor=execute_in_isolation)


def count_files(directory, pattern):
    return len(list(directory.glob(pattern)))


def test_library_edit_invalidates_only_dependent_caches(tmp_path, training_config, monkeypatch):
    library = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "lib/histoslam")
    shutil.copytree(PACKAGE_DIRECTORY.parents[1] / "notebooks", tmp_path / "notebooks")
    monkeypatch.syspath_prepend(library.parent)
    directory = tmp_path / "study"
    directory.mkdir()
    cohort = write_tile_cohort(directory, "a", ["MSI", "MSS"] * 3, normal_every=0)
    write_study(
        directory,
        cohort.replace("normalized = true", ""),
        MSI_TARGET,
        training_config + "recipe = 'finetune'\nfinetune = { steps = 2, batch_size = 8 }",
        MINIMAL_EVALUATION,
        "[tiling]\nmin_edge_share = 0\nmax_ink_share = 1\n[run]\nworkers = 1",
    )
    scores_path = directory / "results/patient_scores.csv"

    assert run_in_isolation(directory, "train") == ["01_preprocessing", "02_training_msi"]
    assert count_files(directory, "derived/tiles/*.zip") == 6
    assert count_files(directory, "derived/models/*") == 7
    original_scores = scores_path.read_text()

    replace_text(library / "synthesis/dcgan.py", "NOISE_SIZE = 100", "NOISE_SIZE = 99")
    assert run_in_isolation(directory, "train") == []
    assert count_files(directory, "derived/tiles/*.zip") == 6
    assert count_files(directory, "derived/models/*") == 7

    weighted_loss = 'reduction="none", weight=torch.tensor([9.0, 1.0])'
    replace_text(library / "mil/finetune.py", 'reduction="none"', weighted_loss)
    assert run_in_isolation(directory, "train") == ["02_training_msi"]
    assert count_files(directory, "derived/tiles/*.zip") == 6
    assert count_files(directory, "derived/models/*") == 14
    assert scores_path.read_text() != original_scores

    replace_text(library / "preprocessing/stain.py", "BETA = 0.15", "BETA = 0.3")
    assert run_in_isolation(directory, "preprocess") == ["01_preprocessing"]
    assert count_files(directory, "derived/tiles/*.zip") == 12
    assert count_files(directory, "derived/models/*") == 14
    assert not scores_path.exists()

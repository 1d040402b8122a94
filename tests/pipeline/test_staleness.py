"""The runner reruns the stages whose inputs have changed, and no others."""

import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

import histoslam as hs
from histoslam.commands.init import init_project
from histoslam.utils.io import read_json, write_json
from support.cli import get_executed_notebooks
from support.executors import execute_library_calls, execute_stub, run_goal
from support.notebooks import edit_cell
from support.runner_cli import run_goal_in_cli
from support.runner_studies import MINIMAL_EVALUATION, make_special_directory
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 6
TRAINING_NOTEBOOK = "notebooks/02_training.ipynb"


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory, training_config):
    """The directory of a study whose targets, msi and tumor, are trained and validated."""
    directory = make_special_directory(tmp_path_factory.mktemp("staleness"))
    training_cohort = write_tile_cohort(directory, "a", LABELS) + 'covariates = ["AGE"]'
    clinical_table = pd.read_csv(directory / "a_clinical.csv")
    clinical_table.assign(AGE=50 + clinical_table.index).to_csv(directory / "a_clinical.csv", index=False)
    write_study(
        directory,
        training_cohort,
        write_tile_cohort(directory, "b", LABELS[:4], role="external"),
        MSI_TARGET,
        "[tiling]\nmax_tiles = 8",
        training_config,
        MINIMAL_EVALUATION,
    )
    run_goal(directory, "all", executor=execute_library_calls)
    return directory


@pytest.fixture
def study_directory(completed_study, tmp_path):
    return shutil.copytree(completed_study, tmp_path / "copy")


@pytest.fixture
def project_directory(study_directory, monkeypatch):
    """`study_directory` as the working directory, with editable copies of the notebooks."""
    init_project(study_directory)
    monkeypatch.chdir(study_directory)
    return study_directory


def find_first_stale_notebook(capsys, directory):
    """Interrupt `run all` in its first notebook, and return that notebook's title."""
    titles = []

    def raise_interrupt(source, executed, parameters):
        titles.append(executed.stem)
        raise KeyboardInterrupt

    status, output = run_goal_in_cli(capsys, "all", directory, executor=raise_interrupt)
    assert status == 130, output
    [title] = titles
    return title


def get_cache_mtimes(directory):
    paths = [*directory.glob("derived/tiles/*"), *directory.glob("derived/features/*/*")]
    assert paths
    return {path: path.stat().st_mtime_ns for path in paths}


def test_second_run_executes_nothing_and_does_not_import_torch(study_directory):
    code = "import sys; from histoslam.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "run", "all", study_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert get_executed_notebooks(process) == []
    assert "Nothing to do" in process.stdout


@pytest.mark.parametrize(
    ("old", "new", "expected_title"),
    [
        ("max_tiles = 8", "max_tiles = 7", "01_preprocessing"),
        ("head_c = 1", "head_c = 2", "02_training_msi"),
        ('covariates = ["AGE"]', "", "02_training_msi"),
    ],
    ids=["tiling", "training", "covariates"],
)
def test_changed_setting_invalidates_first_dependent_stage(study_directory, capsys, old, new, expected_title):
    replace_text(study_directory / "study.toml", old, new)
    assert find_first_stale_notebook(capsys, study_directory) == expected_title


@pytest.mark.parametrize(
    ("name", "expected_title"),
    [
        ("figures/auroc.pdf", "06_figures"),
        ("derived/tiles", "01_preprocessing"),
        ("results/tumor/model", "02_training_tumor"),
    ],
)
def test_deleted_output_invalidates_its_stage(study_directory, capsys, name, expected_title):
    path = study_directory / name
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    assert find_first_stale_notebook(capsys, study_directory) == expected_title


def test_results_that_list_a_moved_module_are_recomputed(study_directory):
    """The manifests of earlier releases list source files that no longer exist."""
    for path in study_directory.glob("results/msi/*/run.json"):
        write_json(path, read_json(path) | {"code": {"slam/final.py": "0" * 24}})
    titles = run_goal(study_directory, "external", executor=execute_library_calls)
    assert titles == ["02_training_msi", "03_external_validation_msi"]


def test_worker_count_invalidates_no_stage(study_directory):
    replace_text(study_directory / "study.toml", "[tiling]", "[run]\nworkers = 1\n[tiling]")
    assert run_goal(study_directory, "all", executor=execute_stub) == []


def test_edited_external_label_reruns_only_its_target_and_preserves_caches(study_directory):
    expected_mtimes = get_cache_mtimes(study_directory)
    replace_text(study_directory / "b_clinical.csv", ",MSS", ",MSI")
    titles = run_goal(study_directory, "external", executor=execute_library_calls)
    assert titles == ["03_external_validation_msi"]
    assert get_cache_mtimes(study_directory) == expected_mtimes
    assert run_goal(study_directory, "all", executor=execute_stub) == ["06_figures"]


def test_stale_results_are_removed_from_collected_tables(study_directory):
    replace_text(study_directory / "study.toml", "head_c = 1", "head_c = 2")
    assert run_goal(study_directory, "train", "msi", executor=execute_library_calls) == ["02_training_msi"]
    metrics = pd.read_csv(study_directory / "results/metrics.csv")
    assert set(metrics.target) == {"msi"}
    assert set(metrics.evaluation) == {"cv"}


def test_edited_notebook_reruns_its_stage_and_later_stages(project_directory):
    edit_cell(project_directory / TRAINING_NOTEBOOK, "thresholds = scores.thresholds", "thresholds = None")
    titles = run_goal(project_directory, "all", "msi", executor=execute_stub)  # which saves other tables
    assert titles == ["02_training_msi", "03_external_validation_msi", "06_figures"]


def test_code_cell_below_exercises_invalidates_no_stage(project_directory):
    notebook = nbformat.read(project_directory / TRAINING_NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("1 / 0"))
    nbformat.write(notebook, project_directory / TRAINING_NOTEBOOK)
    assert run_goal(project_directory, "all", executor=execute_stub) == []


def test_display_name_invalidates_review_but_not_training(study_directory):
    """The review's figures show the target's display name, and no model contains it."""
    study_file = study_directory / "study.toml"
    replace_text(study_file, "[tiling]", '[review]\ntargets = "msi"\n[tiling]')
    assert run_goal(study_file, "review", executor=execute_stub) == ["08_review_msi"]
    assert hs.open_study(study_file).stage("review", "msi").is_current

    replace_text(study_file, "[targets.msi]", '[targets.msi]\nname = "Mismatch repair"')
    study = hs.open_study(study_file)
    assert study.stage("train", "msi").is_current
    assert not study.stage("review", "msi").is_current

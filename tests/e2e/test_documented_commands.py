"""The commands and Python blocks of the docs that use a cohort of one's own, or the public tiles.

The studies' notebooks have run in this process beforehand, so `make` finds its goals up to date. Each
command runs in its own copy of the project.
"""

import re
import shlex
import shutil
from contextlib import chdir

import nbformat
import pandas as pd
import pytest

from histoslam.cli import main
from histoslam.commands.evaluate import evaluate
from histoslam.commands.init import init_project
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from support.cli import get_executed_notebooks
from support.course import (
    FEW_BOOTSTRAPS,
    SMALL_TILING,
    find_code_blocks,
    list_documented_blocks,
    run_notebooks_in_process,
)
from support.documented_commands import (
    CONDA_PATTERN,
    DEMO_PATTERN,
    DEVELOPER_PATTERN,
    INSTALL_PATTERN,
    LAB_PATTERN,
    list_documented_commands,
    run_shell,
)
from support.downloads import make_public_archives, make_public_study, serve_files
from support.studies import MSI_TARGET, write_study
from support.synthesis_studies import minimize_synthesis

# The start of a command, and a text that it prints.
EXPECTED_MESSAGES = {
    "make check STUDY=my-cohort": "18 patients",
    "make forget STUDY=my-cohort": "Forgot 0 slides",
    "make preprocess STUDY=my-cohort": "Nothing to do",
    "make all STUDY=my-cohort": "Nothing to do",
}
# The start of a command, and a file that it creates.
EXPECTED_FILES = {
    "make report STUDY=my-cohort": "my-cohort/report/index.html",
    "make supplement STUDY=my-cohort": "my-cohort/supplement/index.html",
    "histoslam evaluate": "evaluation/model/model.json",
    "histoslam compare": "my-cohort/results/comparison/comparison.csv",
    "histoslam export-features": "h5-features/**/*.h5",
}
PAPERMILL_PATTERN, PREDICT_PATTERN = "papermill ", "histoslam predict "
PUBLIC_STUDY_PATTERN = "make all STUDY=data/tcga-msi/"
# The tests of the GDC download and of the export of synthetic tiles run these two studies.
OTHER_STUDIES_PATTERN = "make all STUDY=(data/tcga-slam|shared-tiles)/"


def simulate_cohort(directory, name, settings):
    """Simulate slides with `settings`, and return the directory that has them and their tables."""
    write_study(directory, f"[cohorts.{name}]\nsimulated = {{ {settings} }}", MSI_TARGET).fetch_cohorts()
    [cohort_directory] = directory.glob(f"derived/simulated/{name}-*")
    return cohort_directory


def write_user_cohort(directory, simulated_directory, training_config):
    """Write the study of docs/own-cohort.md, with simulated slides as the user's own."""
    shutil.copytree(simulated_directory / "slides", directory / "slides")
    shutil.copy(simulated_directory / "SLIDE.csv", directory / "slides.csv")
    clinical = pd.read_csv(simulated_directory / "CLINI.csv").replace({"MSI": {"MSI": "MSI-H"}})
    clinical.to_excel(directory / "clinical.xlsx", index=False)
    documented_config = find_code_blocks(
        (BUNDLED_PROJECT_DIRECTORY / "docs/own-cohort.md").read_text(), "toml"
    )[0]
    write_study(directory, documented_config, SMALL_TILING, training_config)


def write_external_cohort(directory, simulated_directory, model_directory):
    """Write a study of 30 slides whose labels follow the model's ranking, except for two.

    A first evaluation, with alternating labels, gives that ranking and fills the study's caches.
    """
    shutil.copytree(simulated_directory / "slides", directory / "slides")
    table = pd.read_csv(simulated_directory / "SLIDE.csv").assign(MSI=["MSI", "MSS"] * 15)
    table.to_csv(directory / "table.csv", index=False)
    cohort = '[cohorts.b]\nslides = "slides"\nslide_table = "table.csv"\nclinical_table = "table.csv"'
    write_study(directory, cohort, MSI_TARGET)
    tables = evaluate(model_directory, directory, simulated_directory / "evaluation")
    ranks = table.PATIENT.map(tables["patient_scores"].set_index("patient").score.rank(method="first"))
    table["MSI"] = ((ranks > 15) ^ ranks.isin([13, 18])).map({True: "MSI", False: "MSS"})
    table.to_csv(directory / "table.csv", index=False)


@pytest.fixture(scope="module")
def project_template(tmp_path_factory, training_config):
    """A project with every input that the docs name, in which `my-cohort` is up to date."""
    project, simulation_directory = map(tmp_path_factory.mktemp, ["project", "simulation"])
    init_project(project)
    user_slides = simulate_cohort(simulation_directory, "lab_a", "patients = 18, hospitals = 6")
    write_user_cohort(project / "my-cohort", user_slides, training_config)
    run_notebooks_in_process(project / "my-cohort/study.toml", "all", "msi")
    shutil.copytree(project / "my-cohort", project / "other-encoder")

    (project / "new-slides").mkdir()
    shutil.copy(min(user_slides.glob("slides/*-T.tif")), project / "new-slides/case-17.svs")
    other_slides = simulate_cohort(
        simulation_directory, "b", "patients = 30, seed = 1, normal_slide_share = 0"
    )
    write_external_cohort(project / "other-lab", other_slides, project / "my-cohort/results/msi/model")
    return project


@pytest.fixture
def project(project_template, tmp_path):
    return shutil.copytree(project_template, tmp_path / "project")


def run_command(command, project):
    """Return the `CompletedProcess`; or None for `histoslam`, which runs in this process."""
    program, *arguments = shlex.split(command)
    if program != "histoslam":
        return run_shell(f"export TARGETS=msi; {command}", project)
    with chdir(project):
        assert main(arguments) == 0
    return None


def run_documented_command(pattern, project):
    [command] = list_documented_commands(pattern)
    return run_command(command, project)


def test_every_documented_command_has_a_test():
    patterns = [*EXPECTED_MESSAGES, *EXPECTED_FILES, PAPERMILL_PATTERN, PREDICT_PATTERN, PUBLIC_STUDY_PATTERN]
    patterns += [INSTALL_PATTERN, CONDA_PATTERN, DEVELOPER_PATTERN, DEMO_PATTERN, LAB_PATTERN]
    patterns += [OTHER_STUDIES_PATTERN]
    assert list_documented_commands(f"(?!{'|'.join(patterns)})") == []


@pytest.mark.parametrize(("pattern", "expected_message"), EXPECTED_MESSAGES.items())
def test_command_prints_its_message(project, pattern, expected_message):
    assert expected_message in run_documented_command(pattern, project).stdout


@pytest.mark.parametrize(("pattern", "expected_file"), EXPECTED_FILES.items())
def test_command_creates_its_file(project, pattern, expected_file):
    assert list(project.glob(expected_file)) == []
    run_documented_command(pattern, project)
    assert list(project.glob(expected_file)) != []


@pytest.mark.parametrize("command", list_documented_commands(PREDICT_PATTERN))
def test_predict_command_scores_the_new_slide(project, command):
    run_command(command, project)
    assert pd.read_csv(project / "predictions/predictions.csv").status.tolist() == ["ok"]


def test_plain_papermill_reproduces_the_training_scores(project):
    scores_path = project / "my-cohort/results/msi/cv/patient_scores.csv"
    expected_scores = scores_path.read_text()
    scores_path.unlink()
    run_documented_command(PAPERMILL_PATTERN, project)
    assert scores_path.read_text() == expected_scores
    cells = nbformat.read(project / "my-cohort/msi.ipynb", 4).cells
    [roc_cell] = [cell for cell in cells if "hs.plot_performance(" in cell.source]
    assert "image/png" in roc_cell.outputs[-1].data


def list_python_blocks(*, for_prediction):
    """test_installed_demo.py runs the block that reads the demo's results."""
    blocks = [block for block in list_documented_blocks("python") if "data/demo/" not in block]
    return [block for block in blocks if ("predict(" in block) == for_prediction]


@pytest.mark.parametrize("source", list_python_blocks(for_prediction=False), ids=lambda _: "block")
def test_python_block_prints_aurocs_and_saves_a_roc_curve(project, source, monkeypatch, capsys):
    monkeypatch.chdir(project)
    exec(source, {"__name__": "__main__"})
    assert re.search(r"method +auroc +auroc_low +auroc_high", capsys.readouterr().out)
    assert (project / "roc.png").exists()


def test_python_block_scores_the_new_slide(project, monkeypatch):
    [source] = list_python_blocks(for_prediction=True)
    monkeypatch.chdir(project)
    exec(source, {"__name__": "__main__"})
    assert pd.read_csv(project / "predictions/predictions.csv").status.tolist() == ["ok"]


@pytest.fixture(scope="module")
def public_project(tmp_path_factory, training_config, synthesis_config):
    """A project in which data/tcga-msi is up to date, with simulated archives from a local server."""
    project, archives = tmp_path_factory.mktemp("public_project"), make_public_archives()
    init_project(project)
    with serve_files(archives) as (url, _):
        study_directory = project / "data/tcga-msi"
        settings = [FEW_BOOTSTRAPS, training_config, minimize_synthesis(synthesis_config)]
        write_study(study_directory, make_public_study(url, archives), *settings)
        run_notebooks_in_process(study_directory / "study.toml", "all", "msi")
        yield project


def test_make_all_finds_the_public_study_up_to_date(public_project):
    assert get_executed_notebooks(run_documented_command(PUBLIC_STUDY_PATTERN, public_project)) == []


def test_public_study_validates_on_the_test_archive(public_project):
    metrics = pd.read_csv(public_project / "data/tcga-msi/results/metrics.csv")
    assert set(metrics.query("cohort == 'test'").n) == {6}


def test_public_study_scores_synthetic_training_on_the_test_archive(public_project):
    training_sets = pd.read_csv(public_project / "data/tcga-msi/results/msi/synthesis/training_sets.csv")
    assert set(training_sets.n) == {6}

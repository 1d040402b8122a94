"""`histoslam init`, the conda environment file, and the command's start-up imports."""

import re
import subprocess
import sys
import tomllib

import pytest

from histoslam.commands.init import init_project
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY, find_notebook_source
from support.studies import replace_text

EDITED_NOTEBOOK, UNEDITED_NOTEBOOK = "notebooks/00_overview.ipynb", "notebooks/01_preprocessing.ipynb"


@pytest.fixture
def outdated_project(tmp_path, monkeypatch):
    """A project from an older version's template, in which the user has edited one notebook."""
    old_template, project = tmp_path / "old_template", tmp_path / "project"
    init_project(old_template)
    for name in (EDITED_NOTEBOOK, UNEDITED_NOTEBOOK):
        replace_text(old_template / name, "You will learn", "You would learn")
    with monkeypatch.context() as patch:
        patch.setattr("histoslam.commands.init.BUNDLED_PROJECT_DIRECTORY", old_template)
        init_project(project)
    replace_text(project / EDITED_NOTEBOOK, "You would learn", "My notes")
    return project


def test_runner_uses_the_projects_notebook_only_if_it_was_edited(outdated_project, monkeypatch):
    monkeypatch.chdir(outdated_project / "data")
    assert find_notebook_source("00_overview") == outdated_project / EDITED_NOTEBOOK
    assert find_notebook_source("01_preprocessing") == BUNDLED_PROJECT_DIRECTORY / UNEDITED_NOTEBOOK


def test_init_keeps_and_reports_an_edited_notebook(outdated_project):
    assert init_project(outdated_project) == [EDITED_NOTEBOOK]
    assert "My notes" in (outdated_project / EDITED_NOTEBOOK).read_text()


def test_init_updates_an_unedited_notebook(outdated_project):
    init_project(outdated_project)
    assert "You will learn" in (outdated_project / UNEDITED_NOTEBOOK).read_text()


def test_environment_yml_lists_the_dependencies_of_pyproject():
    pyproject = tomllib.loads((BUNDLED_PROJECT_DIRECTORY / "pyproject.toml").read_text())
    requirements = pyproject["project"]["dependencies"]
    environment_text = (BUNDLED_PROJECT_DIRECTORY / "environment.yml").read_text()
    conda_names = re.findall(r"^  - ([\w-]+)", environment_text, re.MULTILINE)
    aliases = {"py-opencv": "opencv-python-headless", "pytorch": "torch", "openslide": "openslide-bin"}
    pypi_names = {
        re.sub("-(base|core)$", "", aliases.get(name, name)).replace("_", "-") for name in conda_names
    }
    assert {requirement.partition(">")[0] for requirement in requirements} - pypi_names == {"simplejpeg"}


def test_cli_module_imports_neither_numpy_nor_pydantic():
    command = [sys.executable, "-c", "import sys, histoslam.cli; print(*sys.modules)"]
    imported_modules = subprocess.check_output(command, text=True).split()
    assert {"numpy", "pydantic"}.intersection(imported_modules) == set()

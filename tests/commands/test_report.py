"""The files of the report and the supplement. tests/e2e/test_report_pages.py opens them in browsers."""

import re
import shutil

import nbformat
import pandas as pd
import pytest

from support.executors import execute_library_calls, execute_stub, run_goal
from support.reports import (
    SUPPLEMENT_FIGURE_TITLES,
    execute_with_outputs,
    write_report_study,
)
from support.runner_studies import read_backups, read_files, write_user_files
from support.studies import replace_text


def execute_overview_and_figures(source, executed, parameters):
    executor = execute_with_outputs if source.stem in ("00_overview", "06_figures") else execute_library_calls
    executor(source, executed, parameters)


def build_report(directory, goal="report"):
    run_goal(directory, goal, "msi", executor=execute_overview_and_figures)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, training_config):
    """A study with a stub review. It held three user files at output paths before the first run."""
    directory = tmp_path_factory.mktemp("report")
    write_report_study(directory, training_config)
    replace_text(directory / "study.toml", "[training]", '[review]\ntargets = "msi"\n[training]')
    write_user_files(directory, ["results/metrics.csv", "results/figures.json", "figures/auroc.png"])
    build_report(directory, "supplement")
    run_goal(directory, "review", executor=execute_stub)
    build_report(directory)
    return directory


@pytest.fixture(scope="module")
def supplement_html(study_directory):
    return "".join(path.read_text() for path in study_directory.glob("supplement/**/*.html"))


def test_patient_without_slide_in_shared_table_is_listed_once(study_directory):
    excluded = pd.read_csv(study_directory / "results/left_out.csv")
    assert excluded.query("reason == 'no slide'").patient.tolist() == ["secret99"]


def test_figures_and_report_back_up_only_user_files(study_directory):
    assert list(read_files(study_directory / "results/replaced").values()) == [b"user data"] * 3


@pytest.mark.parametrize("text", ["Exercises", "Move the slider", "{study_directory}"])
def test_report_omits_exercises_sliders_and_paths(study_directory, text):
    text = text.format(study_directory=study_directory)
    pages = list(study_directory.glob("report/notebooks/*.html"))
    notebooks = [nbformat.read(study_directory / f"results/notebooks/{page.stem}.ipynb", 4) for page in pages]
    assert any(text in cell.source for notebook in notebooks for cell in notebook.cells)

    for path in [*pages, study_directory / "report/report.json"]:
        assert text not in path.read_text(), path


def test_supplement_contains_no_patient_id(study_directory):
    files = read_files(study_directory / "supplement")
    assert files
    assert [path for path, content in files.items() if re.search(rb"(secret|hidden)\d\d", content)] == []


def test_supplement_contains_only_figures_without_tissue(supplement_html):
    titles = re.findall(r"<b>Figure \w+\. (?:Mismatch &lt;repair&gt;\. )?(.*?)\.</b>", supplement_html)
    assert sorted(titles) == SUPPLEMENT_FIGURE_TITLES


def test_supplement_marks_unanswered_checklist_items(supplement_html):
    assert 'Who paid for it?<td> <span class="open">Open.' in supplement_html


def test_rebuilt_report_preserves_user_files_and_deletes_stale_tables(study_directory, tmp_path, capsys):
    directory = shutil.copytree(study_directory, tmp_path / "study")
    user_names = ["comments.docx", ".git/HEAD", "figures/sketch.png"]
    write_user_files(directory / "report", [*user_names, "index.html"])
    stale_table = directory / "report/tables/msi/review/review.csv"
    assert stale_table.exists()
    (directory / "results/msi/review/review.csv").unlink()

    build_report(directory)
    assert "Backed up index.html" in capsys.readouterr().out
    assert [(directory / "report" / name).read_bytes() for name in user_names] == [b"user data"] * 3
    assert read_backups(directory, "report/index.html") == [b"user data"]
    assert not stale_table.exists()

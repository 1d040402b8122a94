"""The scripts in benchmarks/, as far as they can run in seconds."""

import runpy

import pytest

from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from support.studies import MSI_TARGET, write_study
from support.tile_cohorts import write_tile_cohort

BENCHMARK_DIRECTORY = BUNDLED_PROJECT_DIRECTORY / "benchmarks"


@pytest.mark.parametrize("path", sorted(BENCHMARK_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_script_imports_without_running(path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    runpy.run_path(str(path), run_name=path.stem)
    assert capsys.readouterr().out == ""


def test_stain_benchmark_separates_classes_that_differ_in_color(
    tmp_path, training_config, monkeypatch, capsys
):
    cohort = write_tile_cohort(tmp_path, "a", ["MSI", "MSS"] * 9)
    write_study(tmp_path, cohort, MSI_TARGET, training_config)
    monkeypatch.setattr("sys.argv", ["stains.py", str(tmp_path)])
    runpy.run_path(str(BENCHMARK_DIRECTORY / "stains.py"), run_name="__main__")
    [table_row] = [line for line in capsys.readouterr().out.splitlines() if "msi" in line]
    first_auroc = table_row.partition("msi")[2].split()[0]
    assert float(first_auroc) == 1

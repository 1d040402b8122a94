"""How failed slides, a full disk and mistyped variables are reported."""

import errno
import os
import subprocess
from unittest.mock import Mock, patch

import pandas as pd
import papermill
import pytest

from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.exceptions import DamagedCacheError, InputError
from histoslam.pipeline.runner import execute_notebook
from support.cli import run_cli
from support.executors import execute_in_process, execute_stub, run_goal
from support.runner_studies import write_study_with_unscaled_slide
from support.studies import replace_text


def test_too_many_failed_slides_stop_the_run_until_mpp_is_set(tmp_path, capsys):
    write_study_with_unscaled_slide(tmp_path)
    with pytest.raises(InputError, match=r"no scale \(a\): its header has no resolution\. Give mpp"):
        run_goal(tmp_path, "preprocess", executor=execute_stub)
    assert pd.read_csv(tmp_path / "results/slides.csv").status.tolist() == ["ok", "failed"]

    replace_text(tmp_path / "study.toml", 'slides = "in"', 'slides = "in"\nmpp = 0.5')
    run_goal(tmp_path, "all", executor=execute_in_process)
    assert "2 ok, 0 failed" in capsys.readouterr().out


def test_full_disk_error_names_the_file(tmp_path, capsys, monkeypatch):
    quota_error = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    monkeypatch.setattr("pathlib.Path.write_bytes", Mock(side_effect=quota_error))
    status, output = run_cli(capsys, "init", tmp_path)
    assert status == 1
    assert "The disk is full" in output
    assert "Makefile" in output


@pytest.mark.parametrize(
    ("error_type", "message"),
    [
        (InputError, "study.toml: invalid setting"),
        (DamagedCacheError, "tiles.zip: damaged"),
        (OSError, "[Errno 28] No space left on device"),
    ],
)
def test_expected_kernel_error_is_raised_with_its_original_type(tmp_path, error_type, message):
    kernel_error = papermill.PapermillExecutionError(0, 1, "", error_type.__name__, message, [])
    with patch("papermill.execute_notebook", side_effect=kernel_error), pytest.raises(error_type) as raised:
        execute_notebook(
            BUNDLED_PROJECT_DIRECTORY / "notebooks/00_overview.ipynb", tmp_path / "out.ipynb", {}
        )
    assert raised.type is error_type
    assert str(raised.value) == message


def test_unknown_make_variable_is_rejected(tmp_path):
    command = ["make", "--file", BUNDLED_PROJECT_DIRECTORY / "Makefile", "help", "TARGET=msi"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2
    assert "Unknown variable TARGET" in process.stderr

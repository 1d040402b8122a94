"""The order of the stages, the check that precedes them, and the lock that serializes runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from histoslam.pipeline.preflight import CheckReport
from support.executors import execute_stub, run_goal
from support.runner_cli import run_goal_in_cli
from support.runner_studies import make_special_directory
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 6
TIMEOUT_SECONDS = 120


@pytest.fixture
def study_file(tmp_path, training_config):
    directory = make_special_directory(tmp_path)
    training_cohort = write_tile_cohort(directory, "a", LABELS)
    external_cohort = write_tile_cohort(directory, "b", LABELS[:2], role="external")
    tiling = "[tiling]\nmax_tiles = 8"  # too few for a provisional run, whose probes start a process pool
    return write_study(directory, training_cohort, external_cohort, MSI_TARGET, tiling, training_config).file


def enable_two_workers(study_file):
    replace_text(study_file, "[training]", "[run]\nworkers = 2\n[training]")


def test_stages_run_in_dependency_order(study_file):
    assert run_goal(study_file, "all", executor=execute_stub) == [
        "00_overview",
        "01_preprocessing",
        "02_training_msi",
        "02_training_tumor",
        "03_external_validation_msi",
        "03_external_validation_tumor",
        "06_figures",
    ]


def test_two_workers_train_targets_concurrently(study_file):
    run_goal(study_file, "preprocess", executor=execute_stub)
    enable_two_workers(study_file)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def execute_after_barrier(*arguments):
        barrier.wait()
        execute_stub(*arguments)

    titles = run_goal(study_file, "train", executor=execute_after_barrier)
    assert sorted(titles) == ["02_training_msi", "02_training_tumor"]


def test_failed_check_stops_every_target_before_execution(study_file, monkeypatch, capsys):
    def run_failing_check(*_):
        time.sleep(0.3)  # a second thread could start its target in this interval
        return CheckReport({}, [], ["injected check error"])

    run_goal(study_file, "preprocess", executor=execute_stub)
    enable_two_workers(study_file)
    monkeypatch.setattr("histoslam.pipeline.runner.check_inventory", run_failing_check)
    executor = Mock()
    status, output = run_goal_in_cli(capsys, "train", study_file, executor=executor)
    assert status == 1
    assert "error: injected check error" in output
    executor.assert_not_called()


def test_unknown_target_is_rejected_with_suggestion(study_file, capsys):
    status, output = run_goal_in_cli(capsys, "all", study_file, "--targets", "mis", executor=execute_stub)
    assert status == 1
    assert "no target 'mis'. Did you mean 'msi'?" in output


def test_second_run_waits_for_lock_and_repeats_no_stage(study_file, capsys):
    second_runs = []

    def wait_until_blocked():
        output, deadline = "", time.monotonic() + TIMEOUT_SECONDS
        while "Waiting for another run" not in output:
            assert time.monotonic() < deadline
            assert not second_runs[0].done()
            time.sleep(0.05)
            output += capsys.readouterr().out

    def start_second_run_and_execute(*arguments):
        if not second_runs:
            second_runs.append(pool.submit(run_goal, study_file, "preprocess", executor=execute_stub))
            wait_until_blocked()
        execute_stub(*arguments)

    with ThreadPoolExecutor(1) as pool:
        assert run_goal(study_file, "preprocess", executor=start_second_run_and_execute) == [
            "01_preprocessing"
        ]
        assert second_runs[0].result(TIMEOUT_SECONDS) == []

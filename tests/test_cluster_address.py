"""Validation of `run.cluster`. tests/e2e/test_cluster.py uses a real cluster."""

from support.cli import run_cli
from support.studies import write_study


def test_malformed_cluster_address_is_reported_with_its_setting(tmp_path, capsys):
    cohort = "[cohorts.a]\nsimulated = { patients = 15, seed = 3 }"
    write_study(tmp_path, cohort, "[run]\ncluster = 'tcp://127.0.0.1:port'")
    status, output = run_cli(capsys, "run", "preprocess", tmp_path)
    assert status == 1
    assert "error: run.cluster in study.toml" in output

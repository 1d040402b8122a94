"""The process pools that tile slides."""

import os

import joblib

from histoslam.config.schema import Run
from histoslam.utils.parallel import parallel_map, parallel_map_fault_tolerant


def test_job_that_kills_its_process_does_not_affect_other_jobs():
    def run_job(index):
        return os._exit(1) if index == 2 else index

    jobs = [(index,) for index in range(5)]
    results = parallel_map_fault_tolerant(
        run_job, jobs, "crashed", description="", run_settings=Run(workers=2)
    )
    assert list(results) == [0, 1, "crashed", 3, 4]


def test_workers_are_spawned_and_not_forked(monkeypatch):
    monkeypatch.setattr(joblib, "inherited", True, raising=False)
    results = parallel_map(
        lambda: hasattr(joblib, "inherited"), [(), ()], description="", run_settings=Run(workers=2)
    )
    assert results == [False, False]

"""Stages of several targets are used from several threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from histoslam.pipeline.manifest import Stage
from histoslam.pipeline.stage_inputs import StageInputs
from support.studies import write_study


def test_two_threads_compute_the_keys_of_their_stages_at_the_same_time(tmp_path, monkeypatch):
    """A lock that all stages share would deadlock, since `key` and `is_current` read each other."""
    inventory = write_study(tmp_path, "[cohorts.a]\nsimulated = {}").stage("overview").inventory
    both_computing = Barrier(2, timeout=10)
    monkeypatch.setattr(StageInputs, "read_other_inputs", lambda _: both_computing.wait())
    with ThreadPoolExecutor(2) as pool:
        keys = list(pool.map(lambda _: Stage(inventory, "overview").key, range(2)))
    assert len(set(keys)) == 2  # each thread has its own index at the barrier

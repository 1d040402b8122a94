"""data/tcga-slam, against a local mock of the documented GDC and cBioPortal APIs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.datasets import download
from histoslam.exceptions import InputError
from histoslam.preprocessing import batch
from support.cli import run_cli
from support.executors import execute_library_calls, execute_stub, run_goal
from support.slide_files import write_svs
from support.studies import replace_text

COLORS = {"MSI": (200, 70, 150), "MSS": (130, 70, 200), "normal": (235, 160, 215)}
MSI_SENSOR_SCORES = {
    f"TCGA-A{index % 2}-{index:04}": score for index, score in enumerate([25, 0.3] * 6 + [6])
}
PAGE_SIZE = 7  # less than the client requests


class MockApiHandler(BaseHTTPRequestHandler):
    """`server.injected_faults` maps "list" or a file id to a stack of status codes and corruptions."""

    def send_content(self, status, content=b"", end_offset=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content[:end_offset])

    def get_next_fault(self, name):
        faults = self.server.injected_faults.get(name)
        return faults.pop() if faults else None

    def do_POST(self):
        query, hits = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.hits
        if status := self.get_next_fault("list"):
            return self.send_content(status, Retry_After=0)
        assert query["sort"] == "file_id:asc"
        data = {"hits": hits[query["from"] :][:PAGE_SIZE], "pagination": {"total": len(hits)}}
        return self.send_content(200, json.dumps({"data": data}).encode())

    def do_GET(self):
        if "clinical-data" in self.path:
            entries = [
                {"patientId": patient, "sampleId": f"{patient}-{sample_type}"}
                | {"clinicalAttributeId": "MSI_SENSOR_SCORE", "value": str(value)}
                for patient, score in MSI_SENSOR_SCORES.items()
                for sample_type, value in [("01", score), ("06", 99)]
            ]
            return self.send_content(
                200, json.dumps(entries if self.path.endswith("SAMPLE") else []).encode()
            )
        file_id, start = self.path.rpartition("/")[2], int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((file_id, start))
        content, fault = self.server.files[file_id], self.get_next_fault(file_id)
        if isinstance(fault, int):
            return self.send_content(fault, Retry_After=0)
        if fault == "corrupted":
            content = content[::-1]
        return self.send_content(
            206 if start else 200,
            content[start:],
            end_offset=-99 if fault == "truncated" else None,
            Content_Range=f"bytes {start}-{len(content) - 1}/{len(content)}",
        )

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    """The GDC's search hits, and each file's content by id. The file 05-11A is not a slide."""
    path, rng, hits, files = tmp_path_factory.mktemp("gdc") / "a.svs", np.random.default_rng(0), [], {}
    for index, (patient, score) in enumerate(MSI_SENSOR_SCORES.items()):
        for sample in ("01A-01-TS1", "11A-01-BSA", "01Z-00-DX1"):
            tile_class = "normal" if sample[:2] == "11" else "MSI" if score > 10 else "MSS"
            image = (COLORS[tile_class] + rng.normal(0, 25, (64, 96, 1))).clip(0, 255).astype(np.uint8)
            write_svs(path, image.repeat(8, 0).repeat(8, 1), mpp=1)
            file_id = f"{index:02}-{sample[:3]}"
            files[file_id] = b"no slide" * 999 if file_id == "05-11A" else path.read_bytes()
            hits.append(
                {
                    "id": file_id,
                    "file_name": f"{patient}-{sample}.0f1e2d3c-0000-4000-8000-000000000000.svs",
                    "file_size": len(files[file_id]),
                    "md5sum": hashlib.md5(files[file_id]).hexdigest(),
                }
            )
    return hits, files


@pytest.fixture
def server(tmp_path, catalog, training_config, monkeypatch):
    """A running mock server, and a study in `tmp_path` that uses it."""
    monkeypatch.setattr(download, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(download, "CHUNK_BYTES", 1024)  # so that part of a truncated small file is written
    with ThreadingHTTPServer(("127.0.0.1", 0), MockApiHandler) as server:
        server.hits, server.files = catalog
        server.injected_faults, server.requests = {}, []
        text = (BUNDLED_PROJECT_DIRECTORY / "data/tcga-slam/study.toml").read_text()
        text = text.replace("tile_px = 224", "tile_px = 32\nnormalize = false")
        for host in ("https://api.gdc.cancer.gov", "https://www.cbioportal.org"):
            text = text.replace(host, f"http://127.0.0.1:{server.server_port}")
        (tmp_path / "study.toml").write_text(text + training_config)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def list_requested_ids(server):
    return [file_id for file_id, _ in server.requests]


def test_fetch_downloads_only_frozen_slides_and_deletes_them_after_tiling(server, tmp_path, capsys):
    server.injected_faults["list"] = [503, 429]
    hs.open_study(tmp_path).fetch_cohorts()
    assert "downloading 26 slides of 13 patients" in capsys.readouterr().out
    assert {file_id[3:] for file_id in list_requested_ids(server)} == {"01A", "11A"}
    assert not list(tmp_path.glob("tiles/**/*.svs"))


def test_fetch_resumes_after_a_truncated_response(server, tmp_path):
    server.injected_faults["00-01A"] = [500, "truncated", 429]
    hs.open_study(tmp_path).fetch_cohorts()
    is_resumed = [start > 0 for file_id, start in server.requests if file_id == "00-01A"]
    assert is_resumed == [False, False, True, True]


def test_training_retries_failed_downloads_and_uses_the_remaining_slides(server, tmp_path):
    server.injected_faults |= {
        "00-01A": [500, "truncated", 429],
        "01-11A": [404] * 9,
        "03-11A": ["corrupted"],
    }
    hs.open_study(tmp_path).fetch_cohorts()
    server.requests.clear()
    run_goal(tmp_path / "study.toml", "train", "msi", executor=execute_library_calls)

    assert sorted(list_requested_ids(server)) == ["01-11A", "03-11A", "05-11A"]
    reasons = pd.read_csv(tmp_path / "results/slides.csv").query("status != 'ok'").set_index("patient").reason
    assert len(reasons) == 2
    assert "404" in reasons["TCGA-A1-0001"]
    assert "download" not in reasons["TCGA-A1-0005"]
    slam = pd.read_csv(tmp_path / "results/metrics.csv").query("method == 'slam'").iloc[0]
    assert slam["class"] == "10 or more"
    assert slam.n == 12
    assert slam.n_positive == 6
    assert slam.auroc == 1


@pytest.fixture
def subset_study(server, tmp_path):
    """The path of a study that is limited to three patients. One of their six slides is unreadable."""
    replace_text(tmp_path / "study.toml", "# patients = 150", "patients = 3")
    replace_text(tmp_path / "study.toml", "[tiling]", "[run]\nmax_failed_share = 0.2\n[tiling]")
    return tmp_path / "study.toml"


def test_check_reports_slides_that_are_not_fetched(subset_study, capsys):
    _, output = run_cli(capsys, "check", subset_study)
    assert "not fetched yet" in output


def test_subset_grows_after_clean_without_repeating_a_download(server, subset_study, capsys):
    assert hs.open_study(subset_study).preprocess().patient.nunique() == 3
    run_cli(capsys, "clean", subset_study)
    replace_text(subset_study, "patients = 3", "patients = 5")
    assert hs.open_study(subset_study).preprocess().patient.nunique() == 5
    assert len(server.requests) == 10
    assert len(set(server.requests)) == 10


def test_changing_the_tiling_after_slides_are_deleted_is_an_error(subset_study):
    hs.open_study(subset_study).fetch_cohorts()
    replace_text(subset_study, "max_tiles = 400", "max_tiles = 500")
    with pytest.raises(InputError, match="deleted after tiling"):
        hs.open_study(subset_study).fetch_cohorts()


def test_outage_stops_the_run_and_the_next_run_fetches_every_slide(server, tmp_path):
    server.injected_faults |= {file_id: [403] for file_id in server.files}
    with pytest.raises(InputError, match="downloads failed"):
        hs.open_study(tmp_path).fetch_cohorts()
    server.injected_faults.clear()
    assert (hs.open_study(tmp_path).preprocess().status == "ok").sum() == 25


@pytest.fixture
def reader_fault(monkeypatch):
    """Make tiling fail for every slide whose name contains an item of the returned set."""
    name_parts, make_store = set(), batch.make_store

    def make_store_or_fail(job, *arguments):
        if any(part in job.source.name for part in name_parts):
            raise InputError(f"{job.source.path}: cannot be read.")
        make_store(job, *arguments)

    monkeypatch.setattr(batch, "make_store", make_store_or_fail)
    return name_parts


def run_preprocess(study_path):
    """Run `make preprocess`, and return the count of each status in slides.csv."""
    run_goal(study_path, "preprocess", executor=execute_stub)
    return pd.read_csv(study_path.parent / "results/slides.csv").status.value_counts().to_dict()


def test_slide_that_failed_tiling_is_retried_by_the_next_run(subset_study, reader_fault):
    replace_text(subset_study, "share = 0.2", "share = 0.5")
    reader_fault.add("-11A-")
    run_preprocess(subset_study)
    reader_fault.clear()
    assert run_preprocess(subset_study) == {"ok": 5, "failed": 1}


def test_slides_that_failed_tiling_count_toward_the_failure_limit(subset_study, reader_fault):
    reader_fault.add("-11A-")
    with pytest.raises(InputError, match=r"(?s)3 ok, 3 failed.*max_failed_share"):
        run_preprocess(subset_study)


def test_failed_download_counts_toward_the_failure_limit(server, subset_study):
    server.injected_faults |= {file_id: [403] for file_id in server.files if file_id.endswith("11A")}
    with pytest.raises(InputError, match="max_failed_share"):
        run_preprocess(subset_study)


def test_tiling_failures_stop_the_download_early(server, tmp_path, reader_fault):
    reader_fault.add("TCGA")
    with pytest.raises(InputError, match="max_failed_share"):
        hs.open_study(tmp_path).fetch_cohorts()
    assert len(server.requests) == 6


def test_excluded_failure_is_neither_counted_nor_retried(server, subset_study, reader_fault):
    reader_fault.add("-11A-")
    hs.open_study(subset_study).fetch_cohorts()
    names = pd.read_csv(subset_study.parent / "slides.csv").query("TISSUE == 'normal'").FILENAME
    entries = ", ".join(f'"{name}" = "damaged"' for name in names)
    replace_text(subset_study, "outlined = false", f"exclude = {{ {entries} }}")
    server.requests.clear()
    assert run_preprocess(subset_study) == {"ok": 3, "excluded": 3}
    assert server.requests == []


def test_slide_without_tissue_fails_and_is_not_downloaded_again(server, subset_study):
    write_svs(path := subset_study.with_name("blank.svs"), np.full((512, 768, 3), 245, np.uint8), mpp=1)
    content = path.read_bytes()
    blank = {"file_size": len(content), "md5sum": hashlib.md5(content).hexdigest()}
    server.hits = [hit | blank if hit["id"].endswith("11A") else hit for hit in server.hits]
    server.files = server.files | {file_id: content for file_id in server.files if file_id.endswith("11A")}
    replace_text(subset_study, "share = 0.2", "share = 0.5")
    run_preprocess(subset_study)
    assert run_preprocess(subset_study) == {"ok": 3, "failed": 3}
    assert len(server.requests) == 6


def test_failures_in_a_record_of_format_1_are_retried(subset_study, reader_fault):
    reader_fault.add("-11A-")
    hs.open_study(subset_study).fetch_cohorts()
    record = json.loads((path := subset_study.parent / "tiles/.gdc.json").read_text())
    first, *others = [name for name in record["chosen"] if "-11A-" in name]
    record = {field: record[field] for field in ("made_with", "listed", "chosen", "done")}
    failures = {"not_fetched": {first: "the download failed"}, "unusable": dict.fromkeys(others, "damaged")}
    path.write_text(json.dumps(record | failures | {"format": 1}))
    reader_fault.clear()
    assert run_preprocess(subset_study) == {"ok": 5, "failed": 1}

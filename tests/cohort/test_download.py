"""Downloading a cohort's archives from a local server."""

import pytest

from histoslam.cohort.inventory import load_inventory
from histoslam.datasets.download import download_cohorts
from histoslam.exceptions import InputError
from histoslam.study import open_study
from support.downloads import make_public_archives, make_public_study, serve_files
from support.studies import replace_text, write_study

ARCHIVES = make_public_archives()


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("histoslam.datasets.download.INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setattr("histoslam.datasets.download.CHUNK_BYTES", 1024)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def download_archives(directory, **server_options):
    """Write a study in `directory` and download its archives. Return the study and the server's requests."""
    with serve_files(ARCHIVES, **server_options) as (url, requests):
        study = write_study(directory, make_public_study(url, ARCHIVES))
        download_cohorts(study)
    return study, requests


def test_inventory_requires_the_download(tmp_path):
    with (
        serve_files(ARCHIVES) as (url, _),
        pytest.raises(InputError, match=r"not fetched yet.*make preprocess"),
    ):
        load_inventory(write_study(tmp_path, make_public_study(url, ARCHIVES)))


def test_download_prints_the_total_size(tmp_path, capsys):
    download_archives(tmp_path)
    assert f"Downloading {sum(map(len, ARCHIVES.values())) / 1e6:.1f} MB" in capsys.readouterr().out


def test_truncated_response_is_retried(tmp_path):
    study, requests = download_archives(tmp_path, truncated_count=1)
    assert [name for name, *_ in requests] == ["TRAIN.zip", "TRAIN.zip", "TEST.zip"]
    assert list_names(tmp_path / "TEST") == ["MSIH", "nonMSIH"]
    assert list(load_inventory(study).labels["test", "msi"].values()).count("MSIH") == 3


def test_second_download_sends_no_request(tmp_path):
    download_archives(tmp_path)
    _, requests = download_archives(tmp_path)
    assert requests == []


def test_user_agent_names_histoslam(tmp_path):
    _, [(_, headers, _), _] = download_archives(tmp_path)
    assert headers["User-Agent"].startswith("histoslam/")


def test_retry_after_header_is_respected(tmp_path):
    _, requests = download_archives(tmp_path, throttled_count=1)
    throttled_time, retry_time, _ = (time for *_, time in requests)
    assert retry_time - throttled_time >= 1


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_next_run_resumes_a_failed_download(tmp_path, monkeypatch, supports_ranges):
    monkeypatch.setattr("histoslam.datasets.download.MAX_RETRY_COUNT", 0)
    with serve_files(ARCHIVES, truncated_count=1, supports_ranges=supports_ranges) as (url, requests):
        study = write_study(tmp_path, make_public_study(url, ARCHIVES))
        with pytest.raises(InputError, match=r"TRAIN\.zip/content: the download failed"):
            download_cohorts(study)
        assert not (tmp_path / "TRAIN.zip").exists()
        (tmp_path / ".TRAIN.partial/MSIH").mkdir(parents=True)  # as a killed run leaves it
        download_cohorts(study)
    assert list_names(tmp_path) == ["TEST", "TEST.zip", "TRAIN", "TRAIN.zip", "study.toml"]
    _, headers, _ = requests[1]
    start_offset = int(headers["Range"].removeprefix("bytes=").removesuffix("-"))
    assert start_offset > len(ARCHIVES["TRAIN.zip"]) / 2
    assert (tmp_path / "TRAIN.zip").read_bytes() == ARCHIVES["TRAIN.zip"]


def test_existing_archives_are_used_regardless_of_their_size(tmp_path):
    for name, content in ARCHIVES.items():
        (tmp_path / name).write_bytes(content)
    with serve_files({}) as (url, requests):
        study = write_study(tmp_path, make_public_study(url, dict.fromkeys(ARCHIVES, b"other size")))
        download_cohorts(study)
    assert requests == []
    assert len(load_inventory(study).included_slides) == 18


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


@pytest.mark.parametrize(
    ("content", "setting", "message"),
    [
        (flip_bit(ARCHIVES["TRAIN.zip"], 300), "", "damaged or incomplete .Bad CRC"),
        (b"<html>Please log in</html>", "", "it has 26 bytes"),
        (ARCHIVES["TRAIN.zip"], 'checksum = "md5:00"', "MD5 hash"),
    ],
    ids=["CRC", "size", "checksum"],
)
def test_invalid_archive_is_not_unpacked(tmp_path, content, setting, message):
    with serve_files(ARCHIVES | {"TRAIN.zip": content}) as (url, _):
        write_study(tmp_path, make_public_study(url, ARCHIVES))
        replace_text(tmp_path / "study.toml", 'archive = "TRAIN.zip"', f'archive = "TRAIN.zip"\n{setting}')
        with pytest.raises(InputError, match=message):
            download_cohorts(open_study(tmp_path))
    assert not (tmp_path / "TRAIN").exists()

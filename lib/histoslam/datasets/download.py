"""HTTP downloads with retries and resumption, and cohorts that are published as zip archives."""

import hashlib
import shutil
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from histoslam.cohort.locations import (
    EXTRACTED_DIRECTORY_NAME,
    EXTRACTING_DIRECTORY_NAME,
    get_pending_directory,
)
from histoslam.config.cohorts import Download
from histoslam.config.loader import StudyFile
from histoslam.exceptions import InputError, format_size
from histoslam.utils.io import hash_values, list_visible_entries
from histoslam.utils.parallel import report_progress

T = TypeVar("T")
MAX_RETRY_COUNT = 5  # consecutive retries that receive no new byte
INITIAL_BACKOFF_SECONDS = 1
MAX_BACKOFF_SECONDS = 600
TIMEOUT_SECONDS = 60
RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
CHUNK_BYTES = 2**16


class DownloadError(Exception):
    """A request failed permanently or too often, or a downloaded file is invalid."""


def download_cohorts(study: StudyFile) -> None:
    """Download and unpack the archive of each cohort that has a `download` and whose directory is empty.

    An archive that is already on disk is used without checking its size or checksum. Raise `InputError` if
    a download fails, an archive is damaged, or disk space is insufficient.
    """
    pending = []
    for cohort in study.settings.cohorts.values():
        if cohort.download and (directory := get_pending_directory(cohort)):
            pending.append((cohort.download, directory))
    # By path, because cohorts can share an archive.
    missing_archives = {source.archive: source for source, _ in pending if not source.archive.exists()}
    total_bytes = sum(source.bytes for source in missing_archives.values())
    if total_bytes:
        free_bytes = shutil.disk_usage(study.paths.directory).free
        print(f"Downloading {format_size(total_bytes)}; as much again is needed to unpack it.", flush=True)
        if 2 * total_bytes > free_bytes:
            raise InputError(
                f"{study.paths.directory}: only {format_size(free_bytes)} of disk is free, but "
                f"{format_size(2 * total_bytes)} is needed."
            )
    for source in missing_archives.values():
        _download_archive(source)
    for source, directory in pending:
        _unpack_archive(source.archive, directory)


def request_json(url: str, body: dict[str, Any] | None = None) -> Any:
    """Return the parsed JSON response from `url`: to a POST of `body`, or without one to a GET.

    Transient failures are retried. Raise `DownloadError` if the request still fails.
    """
    import requests  # slow to import, and few runs download

    def send_request() -> Any:
        method = "POST" if body else "GET"
        response = requests.request(method, url, json=body, headers=_make_headers(), timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response.json()

    return _retry(send_request)


def download_file(
    url: str, path: Path, size_bytes: int, checksum: str | None, *, show_progress: bool = True
) -> None:
    """Download `url` to `path`, which is created only once the file is complete and verified.

    A partial download is kept in a hidden file, and resumed by the next attempt or run. `checksum` has the
    form "md5:<hex digest>". Raise `DownloadError` if the download fails, or its size or checksum is wrong.
    """
    import requests

    partial_path = path.with_name(f".{path.name}.{hash_values(url, size_bytes)[:8]}.partial")
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path.touch()

    def download_remainder() -> None:
        offset = partial_path.stat().st_size
        if offset >= size_bytes:
            return
        headers = _make_headers()
        if offset:
            headers["Range"] = f"bytes={offset}-"
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # the file has no bytes after `offset`
            response.raise_for_status()
            _write_response(response, partial_path, size_bytes, show_progress)

    _retry(download_remainder, get_progress=lambda: partial_path.stat().st_size)
    if error := _get_integrity_error(partial_path, size_bytes, checksum):
        partial_path.unlink()
        raise DownloadError(error)
    partial_path.replace(path)


def _make_headers() -> dict[str, str]:
    # Zenodo has refused the default User-Agent of `requests`. Byte ranges refer to the encoded content, so
    # compression is disabled.
    return {"User-Agent": f"histoslam/{version('histoslam')}", "Accept-Encoding": "identity"}


def _retry(request: Callable[[], T], get_progress: Callable[[], int] = lambda: 0) -> T:
    """Return the result of `request()`, retrying transient failures with exponential backoff.

    The failure count restarts whenever `get_progress()` reaches a new maximum.
    """
    import requests

    failure_count = 0
    max_progress = get_progress()
    while True:
        try:
            return request()
        except requests.RequestException as error:
            progress = get_progress()
            failure_count = 1 if progress > max_progress else failure_count + 1
            max_progress = max(max_progress, progress)
            response = error.response if isinstance(error, requests.HTTPError) else None
            is_permanent = response is not None and response.status_code not in RETRYABLE_STATUS_CODES
            if is_permanent or failure_count > MAX_RETRY_COUNT:
                raise DownloadError(error) from None
            backoff_seconds = INITIAL_BACKOFF_SECONDS * 2 ** (failure_count - 1)
            _wait_before_retry(max(_parse_retry_after(response), backoff_seconds))


def _parse_retry_after(response: Any) -> float:
    """Return the seconds in the Retry-After header of `response`; 0 without a response or a valid header."""
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if response is None:
        return 0
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0


def _wait_before_retry(seconds: float) -> None:
    """Sleep for `seconds`. Raise `DownloadError` if that exceeds `MAX_BACKOFF_SECONDS`."""
    if seconds > MAX_BACKOFF_SECONDS:
        raise DownloadError(f"the server requests a delay of {seconds / 60:.0f} minutes")
    print(f"Retrying in {seconds:.0f} s.", flush=True)
    time.sleep(seconds)


def _write_response(response: Any, path: Path, size_bytes: int, show_progress: bool) -> None:
    """Stream the body of `response` into `path`, and stop early if the file exceeds `size_bytes`."""
    from tqdm import tqdm

    # A server may ignore the Range header, and send the whole file.
    is_resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
    content_range = response.headers.get("Content-Range", "")
    if is_resumed and not content_range.startswith(f"bytes {path.stat().st_size}-"):
        path.unlink()
        raise DownloadError(f"the server sent another byte range than requested: {content_range!r}")
    with (
        path.open("ab" if is_resumed else "wb") as file,
        tqdm(
            total=size_bytes, initial=file.tell(), unit="B", unit_scale=True, disable=not show_progress
        ) as bar,
    ):
        for chunk in response.iter_content(CHUNK_BYTES):
            bar.update(file.write(chunk))
            if file.tell() > size_bytes:
                return


def _get_integrity_error(path: Path, size_bytes: int, checksum: str | None) -> str | None:
    """Return how the file `path` differs from `size_bytes` or `checksum`, or None if it matches."""
    actual_bytes = path.stat().st_size
    if actual_bytes != size_bytes:
        return f"it has {actual_bytes:,} bytes, not {size_bytes:,}"
    if checksum:
        algorithm, _, expected_digest = checksum.partition(":")
        with path.open("rb") as file:
            actual_digest = hashlib.file_digest(file, algorithm).hexdigest()
        if actual_digest != expected_digest:
            return f"its {algorithm.upper()} hash is {actual_digest}, not {expected_digest}"
    return None


def _download_archive(source: Download) -> None:
    try:
        download_file(source.url, source.archive, source.bytes, source.checksum)
    except DownloadError as error:
        raise InputError(
            f"{source.url}: the download failed ({error}). Run the same command to try again, "
            f"or download the file manually and save it as {source.archive}."
        ) from None


def _unpack_archive(archive: Path, directory: Path) -> None:
    """Add the entries of `archive` to `directory`, without overwriting. An interrupted call is resumed."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: a file, but {archive.name} unpacks to a directory there. Move it.")
    extracted_directory = directory / EXTRACTED_DIRECTORY_NAME
    if not extracted_directory.exists():
        _extract_archive(archive, directory)
    for entry in list(extracted_directory.iterdir()):
        if not (directory / entry.name).exists():
            entry.rename(directory / entry.name)
    shutil.rmtree(extracted_directory)


def _extract_archive(archive: Path, directory: Path) -> None:
    """Create `EXTRACTED_DIRECTORY_NAME` in `directory`, once every file of `archive` has passed its CRC."""
    is_new = not directory.exists()
    temporary_directory = directory / EXTRACTING_DIRECTORY_NAME
    shutil.rmtree(temporary_directory, ignore_errors=True)
    # An interrupted extraction of 0.5.0 leaves this directory.
    shutil.rmtree(directory.with_name(f".{directory.name}.partial"), ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        with zipfile.ZipFile(archive) as zip_file:
            members = zip_file.infolist()
            total_bytes = sum(member.file_size for member in members)
            if total_bytes > shutil.disk_usage(temporary_directory).free:
                raise InputError(
                    f"{archive}: unpacks to {format_size(total_bytes)}, which exceeds the free disk space."
                )
            for member in report_progress(members, len(members), f"Unpacking {archive.name}"):
                zip_file.extract(member, temporary_directory)
        nested_directory = temporary_directory / directory.name
        is_nested = (
            list_visible_entries(temporary_directory) == [nested_directory] and nested_directory.is_dir()
        )
        content_directory = nested_directory if is_nested else temporary_directory
        content_directory.rename(directory / EXTRACTED_DIRECTORY_NAME)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{archive}: damaged or incomplete ({error}). Delete it to download it again."
        ) from None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it is empty only after a failure
                directory.rmdir()

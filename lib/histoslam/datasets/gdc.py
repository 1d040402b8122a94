"""TCGA cohorts from the Genomic Data Commons (GDC) and cBioPortal. Only each slide's tiles are stored."""

import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from histoslam.cohort.filters import match_exclusions
from histoslam.cohort.locations import (
    GDC_RECORD_FORMAT,
    get_failed_gdc_slides,
    get_gdc_record_path,
    load_gdc_record,
)
from histoslam.cohort.reasons import FAILURE_CODES, Reason, ReasonCode, make_reason
from histoslam.config.cohorts import Cohort, Gdc
from histoslam.config.loader import StudyFile
from histoslam.config.schema import Tiling
from histoslam.datasets.download import DownloadError, download_file, request_json
from histoslam.exceptions import InputError, format_exception, format_size
from histoslam.preprocessing.batch import run_tiling_jobs
from histoslam.preprocessing.tile_store import JPEG_BYTES_PER_PIXEL, TileStore
from histoslam.preprocessing.tiling import TilingJob
from histoslam.utils.io import hash_values, list_visible_entries, write_bytes, write_csv, write_json
from histoslam.utils.parallel import report_progress
from histoslam.utils.tables import read_table
from histoslam.wsi.discovery import SlideFiles
from histoslam.wsi.filenames import parse_barcode

PAGE_SIZE = 500
BATCH_SIZE = 3  # slides that are downloaded concurrently, then tiled and deleted
SAMPLE_CODE_SLICE = slice(13, 15)  # of a TCGA barcode
TISSUE_BY_SAMPLE_CODE = {"01": "tumor", "11": "normal"}  # primary tumor, and solid normal tissue
# The other codes are results of QC, which a slide with the same checksum and settings would repeat.
RETRYABLE_CODES = {ReasonCode.DOWNLOAD_FAILED, ReasonCode.UNREADABLE, ReasonCode.READER_CRASHED}
Slide = dict[str, Any]  # name, patient, tissue, id, bytes and md5, as stored in the cohort's record


def fetch_gdc(study: StudyFile, *, retry: bool = False) -> None:
    """Download and tile the pending slides of every cohort that has a `gdc` setting.

    With `retry`, slides that an earlier run could not download or read are fetched again. Raise `InputError`
    if a service fails, disk space is insufficient, or too many slides fail.
    """
    for name, cohort in study.settings.cohorts.items():
        if cohort.gdc:
            _CohortFetcher(study, name, cohort, cohort.gdc).fetch_pending_slides(retry=retry)


def list_gdc_slides(source: Gdc) -> list[Slide]:
    """Return the frozen tumor and normal slides of `source.projects`, sorted by name.

    Nearly all normal slides are frozen, so paraffin tumor slides would confound tissue with preparation.
    Raise `InputError` if the request fails or there are none.
    """
    filters = {"cases.project.project_id": source.projects, "data_type": ["Slide Image"], "access": ["open"]}
    conditions = [
        {"op": "in", "content": {"field": name, "value": list(values)}} for name, values in filters.items()
    ]
    query = {
        "filters": {"op": "and", "content": conditions},
        "sort": "file_id:asc",
        "size": PAGE_SIZE,
        "fields": "file_id,file_name,file_size,md5sum",
    }
    hits: list[dict[str, Any]] = []
    with _convert_api_errors(source.api):
        while True:
            page = request_json(f"{source.api.rstrip('/')}/files", query | {"from": len(hits)})["data"]
            hits += page["hits"]
            total_count = page["pagination"]["total"]
            if len(hits) >= total_count:
                break
            if not page["hits"]:
                raise ValueError(f"the list ends after {len(hits)} of {total_count} files")
        slides = {slide["name"]: slide for slide in map(_parse_hit, hits) if slide}
    if not slides:
        raise InputError(f"{source.api}: lists no frozen slide of {', '.join(source.projects)}.")
    return [slides[name] for name in sorted(slides)]


def fetch_clinical_table(source: Gdc) -> pd.DataFrame:
    """Return cBioPortal's sample and patient attributes of each patient who has a primary tumor sample.

    Raise `InputError` if the request fails or there are none.
    """
    rows: dict[str, dict[str, str]] = {}
    url = f"{source.cbioportal_api.rstrip('/')}/studies/{source.cbioportal_study}/clinical-data"
    with _convert_api_errors(source.cbioportal_api):
        for entry in request_json(f"{url}?clinicalDataType=SAMPLE"):
            patient = entry["patientId"].upper()
            if TISSUE_BY_SAMPLE_CODE.get(entry["sampleId"][SAMPLE_CODE_SLICE]) == "tumor":
                rows.setdefault(patient, {})[entry["clinicalAttributeId"]] = entry["value"]
        for entry in request_json(f"{url}?clinicalDataType=PATIENT"):
            patient = entry["patientId"].upper()
            if patient in rows:
                rows[patient][entry["clinicalAttributeId"]] = entry["value"]
    if not rows:
        raise InputError(f"{url}: lists no primary tumor.")
    return pd.DataFrame.from_dict(rows, orient="index").sort_index().rename_axis("PATIENT").reset_index()


@contextmanager
def _convert_api_errors(api_url: str) -> Iterator[None]:
    """Convert an error in a request, or in parsing its response, to an `InputError` naming `api_url`."""
    try:
        yield
    except DownloadError as error:
        raise InputError(
            f"{api_url}: the request failed ({error}). Run the same command to try again."
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{api_url}: unexpected response ({format_exception(error)}).") from None


def _parse_hit(hit: dict[str, Any]) -> Slide | None:
    """Return the slide of a search hit, or None unless it is a frozen tumor or normal section."""
    file_name = hit["file_name"]
    barcode = parse_barcode(file_name)
    # The file name becomes a directory name, and the id part of a URL, so their characters are restricted.
    if not (
        re.fullmatch(r"\w[\w.-]{0,150}\.svs", file_name, re.ASCII) and re.fullmatch(r"[\w-]+", hit["id"])
    ):
        return None
    if not (barcode and barcode.is_frozen):
        return None
    tissue = TISSUE_BY_SAMPLE_CODE.get(barcode.text[SAMPLE_CODE_SLICE])
    if not tissue:
        return None
    return {
        "name": file_name.removesuffix(".svs"),
        "patient": barcode.patient.upper(),
        "tissue": tissue,
        "id": hit["id"],
        "bytes": int(hit["file_size"]),
        "md5": str(hit["md5sum"]).lower(),
    }


class _CohortFetcher:
    """Downloads and tiles one cohort's slides, and keeps its progress in the record of `load_gdc_record`."""

    def __init__(self, study: StudyFile, name: str, cohort: Cohort, source: Gdc) -> None:
        assert cohort.tiles
        self.study = study
        self.name = name
        self.cohort = cohort
        self.source = source
        self.directory = cohort.tiles
        self.temporary_directory = self.directory / ".fetching"
        self.tiling: Tiling = study.settings.tiling.model_copy(update={"tile_um": cohort.tile_um})
        self.record = load_gdc_record(cohort)

    def fetch_pending_slides(self, *, retry: bool) -> None:
        """Fetch the selected slides that have neither tiles nor a recorded failure. See `fetch_gdc`."""
        self._initialize_record()
        slides = self._select_slides()
        names = [slide["name"] for slide in slides]
        exclusions = match_exclusions(self.cohort, names, [slide["patient"] for slide in slides])
        included_names = {name for name, keys in zip(names, exclusions, strict=True) if not keys}
        skipped_names = set(self.record["failures"])
        if retry:
            skipped_names -= self._find_failures(RETRYABLE_CODES) & included_names
        pending_slides = [
            slide
            for slide in slides
            if slide["name"] not in skipped_names and not (self.directory / slide["name"]).exists()
        ]
        assert self.cohort.slide_table
        is_complete = get_failed_gdc_slides(self.cohort) is not None and self.cohort.slide_table.exists()
        if pending_slides or not is_complete:
            self._update_slide_table(slides)
            self._update_record(chosen=names, done=None)
            self._fetch_slides(pending_slides, included_names)
            self._update_record(done=self.source.model_dump(mode="json", include={"patients"}))

    def _initialize_record(self) -> None:
        """Create the record if there is none. Raise `InputError` if the directory holds other content."""
        settings = {"projects": sorted(self.source.projects), "tiling": self.tiling.model_dump(mode="json")}
        if not self.record:
            if list_visible_entries(self.directory):
                raise InputError(
                    f"{self.directory}: is not empty, and was not filled from the GDC. Set `tiles` to a new "
                    "directory."
                )
            slides = list_gdc_slides(self.source)
            self._update_record(format=GDC_RECORD_FORMAT, made_with=settings, listed=slides, failures={})
        elif self.record["made_with"] != settings:
            raise InputError(
                f"{self.directory}: filled with other projects or [tiling] settings, and its slides were "
                "deleted after tiling. Undo the change, or set `tiles` to a new directory."
            )

    def _update_record(self, **changes: Any) -> None:
        """Apply `changes` to the record, and write it."""
        self.record |= changes
        write_json(get_gdc_record_path(self.cohort), self.record)

    def _find_failures(self, codes: set[ReasonCode]) -> set[str]:
        """Return the names of the slides whose recorded reason has one of `codes`."""
        return {name for name, reason in self.record["failures"].items() if reason["reason_code"] in codes}

    def _add_failure(self, name: str, code: ReasonCode, detail: str) -> None:
        self._update_record(failures=self.record["failures"] | {name: make_reason(code, detail)})

    def _drop_failures(self, names: set[str]) -> None:
        """Remove `names` from the recorded failures, so that those slides are pending again."""
        failures = self.record["failures"]
        self._update_record(failures={name: failures[name] for name in failures if name not in names})

    def _select_slides(self) -> list[Slide]:
        """Return the slides of up to `gdc.patients` patients who have a tumor slide and clinical data.

        Patients are ordered by hash, so that a smaller selection is a subset of every larger one.
        """
        path = self.cohort.clinical_table
        assert path
        if not path.exists():  # never overwritten, because the user may add columns
            write_csv(fetch_clinical_table(self.source), path)
        table_patients = set(read_table(path, ["PATIENT"], (), self.cohort.columns).rows.PATIENT.str.upper())
        tumor_patients = {slide["patient"] for slide in self.record["listed"] if slide["tissue"] == "tumor"}
        eligible_patients = sorted(tumor_patients & table_patients, key=hash_values)
        patients = set(eligible_patients[: self.source.patients])
        if not patients:
            raise InputError(f"{path}: none of its patients has a frozen tumor slide at the GDC.")
        return [slide for slide in self.record["listed"] if slide["patient"] in patients]

    def _update_slide_table(self, slides: list[Slide]) -> None:
        """Add and remove rows of the slide table to match the selected `slides`. User edits are preserved."""
        path = self.cohort.slide_table
        assert path
        names = [slide["name"] for slide in slides]
        if names == self.record.get("chosen") and path.exists():
            return
        table = pd.DataFrame(slides)[["patient", "name", "tissue"]]
        table = table.set_axis(["PATIENT", "FILENAME", "TISSUE"], axis=1)
        if path.exists():
            header = read_table(path, ["PATIENT", "FILENAME"]).header
            existing_rows = read_table(path, ["PATIENT", "FILENAME"], [name for name in header if name]).rows
            deselected_names = set(self.record.get("chosen", ())) - set(names)
            existing_rows = existing_rows[~existing_rows.FILENAME.isin(deselected_names)]
            table = pd.concat([existing_rows, table]).drop_duplicates("FILENAME")
        write_csv(table, path)

    def _check_disk_space(self, slides: list[Slide]) -> None:
        """Print the disk space that `slides` need, and raise `InputError` if too little is free."""
        sizes = sorted(slide["bytes"] for slide in slides)
        batch_bytes = sum(sizes[-BATCH_SIZE:])
        # A tile is stored twice: in the cohort's directory, and in the study's tile store.
        tile_bytes = 2 * len(slides) * self.tiling.max_tiles * self.tiling.tile_px**2 * JPEG_BYTES_PER_PIXEL
        free_bytes = shutil.disk_usage(self.directory).free
        patient_count = len({slide["patient"] for slide in slides})
        print(
            f"{self.name}: downloading {len(slides):,} slides of {patient_count:,} patients, "
            f"{format_size(sum(sizes))} in all. Only their tiles are kept: "
            f"at most {format_size(tile_bytes)}, and {format_size(batch_bytes)} more while it runs; "
            f"{format_size(free_bytes)} is free. For fewer, set gdc.patients.",
            flush=True,
        )
        if batch_bytes + tile_bytes / 2 > free_bytes:
            raise InputError(
                f"{self.directory}: only {format_size(free_bytes)} of disk is free. Lower gdc.patients or "
                "tiling.max_tiles."
            )

    def _fetch_slides(self, slides: list[Slide], included_names: set[str]) -> None:
        """Fetch `slides`. Raise `InputError` once the failures among `included_names` exceed the limit."""
        if slides:
            self._check_disk_space(slides)
        self._drop_failures({slide["name"] for slide in slides})
        max_fraction = self.study.settings.run.max_failed_share
        max_failure_count = max(BATCH_SIZE, max_fraction * len(included_names))
        results = self._iter_fetch_results(slides)
        for name, reason in report_progress(results, len(slides), "Fetching and tiling slides"):
            failure_count = len(self._find_failures(FAILURE_CODES) & included_names)
            if reason and failure_count > max_failure_count:
                self._drop_failures(self._find_failures(RETRYABLE_CODES))
                raise InputError(
                    f"{self.source.api}: {failure_count} downloads failed or could not be tiled, which is "
                    f"more than run.max_failed_share ({max_fraction:.0%}). The last, {name}: "
                    f"{reason['reason'].rstrip('.')}. Run the same command to resume, or raise "
                    "run.max_failed_share."
                )

    def _iter_fetch_results(self, slides: list[Slide]) -> Iterator[tuple[str, Reason | None]]:
        """Download and tile `slides` in batches. Yield each slide's name, and its reason if it failed."""
        for start in range(0, len(slides), BATCH_SIZE):
            batch = slides[start : start + BATCH_SIZE]
            names = [slide["name"] for slide in batch]
            with ThreadPoolExecutor(BATCH_SIZE) as executor:
                errors = dict(zip(names, executor.map(self._download_slide, batch), strict=True))
            for name, error in errors.items():
                if error:
                    self._add_failure(name, ReasonCode.DOWNLOAD_FAILED, f"the download failed: {error}")
            self._tile_slides([name for name in names if not errors[name]])
            for name in names:
                yield name, self.record["failures"].get(name)

    def _download_slide(self, slide: Slide) -> str | None:
        """Download `slide` into the temporary directory. Return the error message, or None on success."""
        url = f"{self.source.api.rstrip('/')}/data/{slide['id']}"
        path = self.temporary_directory / f"{slide['name']}.svs"
        try:
            if not path.exists():
                download_file(url, path, slide["bytes"], f"md5:{slide['md5']}", show_progress=False)
        except DownloadError as error:
            return str(error)
        return None

    def _tile_slides(self, names: list[str]) -> None:
        """Tile the downloaded slides `names` into the cohort's directory, and delete their slide files."""
        settings = self.study.settings
        tasks = []
        for name in names:
            slide_files = SlideFiles(self.temporary_directory, name, (f"{name}.svs",))
            job = TilingJob(slide_files, "", self.tiling, settings.seed, fallback_mpp=self.cohort.mpp)
            tasks.append((job, self.temporary_directory / f"{job.key}.zip"))
        results = list(run_tiling_jobs(tasks, settings.run.to_local(), description=""))
        for (job, store_path), result in zip(tasks, results, strict=True):
            name = job.source.name
            if result["status"] == "ok":
                tile_directory = self.temporary_directory / name
                _write_tile_files(TileStore(store_path), tile_directory)
                tile_directory.replace(self.directory / name)
            else:
                self._add_failure(name, ReasonCode(result["reason_code"]), result["reason"])
            store_path.unlink(missing_ok=True)
            job.source.path.unlink()


def _write_tile_files(store: TileStore, directory: Path) -> None:
    """Replace `directory` with the tiles of `store`, named by slide and coordinates as in a tile cohort."""
    shutil.rmtree(directory, ignore_errors=True)
    for index, (x, y) in enumerate(store.grid.get_corners(store.grid_indices)):
        write_bytes(directory / f"{directory.name}_({x},{y}).jpg", store.read_jpeg(index))

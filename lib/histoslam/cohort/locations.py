"""Where the files of a simulated, downloaded or GDC cohort are, and whether they exist yet."""

from pathlib import Path
from typing import Any

from histoslam.cohort.reasons import Reason, ReasonCode, make_reason
from histoslam.config.cohorts import Cohort
from histoslam.config.loader import StudyFile
from histoslam.exceptions import InputError, format_size
from histoslam.utils.io import hash_values, list_visible_entries, read_json
from histoslam.utils.source_hash import get_modified_source_digests

GDC_RECORD_FORMAT = 2
SIMULATION_VERSION = 1  # increment it when a change in datasets/ alters the simulated slides
# Inside the cohort's directory: the archive during extraction, and its verified entries until they are moved.
EXTRACTING_DIRECTORY_NAME = ".histoslam-extracting"
EXTRACTED_DIRECTORY_NAME = ".histoslam-extracted"
PREPROCESS_HINT = "Run `make preprocess` or notebook 01."


def get_gdc_record_path(cohort: Cohort) -> Path:
    """Return the path of the JSON file that records a GDC cohort's download."""
    assert cohort.tiles
    return cohort.tiles / ".gdc.json"


def load_gdc_record(cohort: Cohort) -> dict[str, Any]:
    """Return a GDC cohort's record in the current format; empty if there is none.

    Its keys are stored names:

    - `made_with`: the projects and the tiling settings
    - `listed`: every slide that the GDC lists
    - `chosen`: the names of the selected patients' slides
    - `failures`: the reason of each slide that has no tiles, by name
    - `done`: the `patients` setting, once every selected slide has been attempted
    """
    return _upgrade_gdc_record(read_json(get_gdc_record_path(cohort)))


def _upgrade_gdc_record(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("format") != 1:
        return record
    # Format 1 has no reason codes. `UNREADABLE` is retried, which records the actual code.
    codes = {"unusable": ReasonCode.UNREADABLE, "not_fetched": ReasonCode.DOWNLOAD_FAILED}
    failures = {}
    for field, code in codes.items():
        for name, detail in record.pop(field).items():
            failures[name] = make_reason(code, detail)
    return record | {"format": GDC_RECORD_FORMAT, "failures": failures}


def get_failed_gdc_slides(cohort: Cohort) -> dict[str, Reason] | None:
    """Return the reason of each selected slide that has no tiles; None until all have been attempted."""
    record = load_gdc_record(cohort)
    if not cohort.gdc or record.get("done") != cohort.gdc.model_dump(mode="json", include={"patients"}):
        return None
    return {name: record["failures"][name] for name in record["chosen"] if name in record["failures"]}


def get_pending_directory(cohort: Cohort) -> Path | None:
    """Return the directory into which the cohort's archive has yet to be unpacked, or None."""
    directory = cohort.tiles or cohort.slides
    if not (cohort.download and directory):
        return None
    is_interrupted = (directory / EXTRACTED_DIRECTORY_NAME).exists()
    return directory if is_interrupted or not list_visible_entries(directory) else None


def require_downloaded(cohort: Cohort) -> None:
    """Raise `InputError` if the cohort's archive or GDC slides are not fetched yet."""
    if cohort.download and (directory := get_pending_directory(cohort)):
        size = format_size(cohort.download.bytes)
        raise InputError(f"{directory}: not fetched yet ({size}). {PREPROCESS_HINT}")
    if cohort.gdc and get_failed_gdc_slides(cohort) is None:
        raise InputError(f"{cohort.tiles}: not fetched yet. {PREPROCESS_HINT}")


def get_simulated_directory(study: StudyFile, cohort_name: str) -> Path:
    """Return a simulated cohort's directory, whose name includes a hash of its settings."""
    settings = study.settings.cohorts[cohort_name].simulated
    assert settings
    # `hospitals = 1` is not hashed, so that directories written without that setting remain valid. A user may
    # have edited their tables.
    hashed_settings = settings.model_dump(exclude={"hospitals"} if settings.hospitals == 1 else None)
    key = hash_values(SIMULATION_VERSION, hashed_settings, *get_modified_source_digests("simulated"))
    return study.paths.derived / "simulated" / f"{cohort_name}-{key[:8]}"


def resolve_simulated_cohort(study: StudyFile, cohort_name: str) -> Cohort:
    """Return a cohort's settings; for a simulated cohort, with the paths of its slides and tables filled in.

    Raise `InputError` if those are not written yet.
    """
    cohort = study.settings.cohorts[cohort_name]
    if not cohort.simulated:
        return cohort
    directory = get_simulated_directory(study, cohort_name)
    if not (directory / "SLIDE.csv").exists():
        raise InputError(
            f"{study.file}: the slides of {cohort_name} are not simulated yet. {PREPROCESS_HINT}"
        )
    paths = {
        "slides": directory / "slides",
        "clinical_table": directory / "CLINI.csv",
        "slide_table": directory / "SLIDE.csv",
    }
    return cohort.model_copy(update=paths)

"""The record of the patients on whom a target's models were trained.

It is stored beside the model directories, so that those contain no patient ids.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histoslam.cohort.inventory import Inventory
from histoslam.utils.io import hash_file, is_valid_array_file, read_json, write_json
from histoslam.utils.text import normalize_id
from histoslam.wsi.discovery import extract_patient_id
from histoslam.wsi.filenames import (
    UUID_SUFFIX_PATTERN,
    get_site_code,
    normalize_slide_name,
    parse_barcode,
    resolve_hospital,
)
from histoslam.wsi.fingerprint import DIGEST_PREFIX, hash_features

TRAINING_RECORD_FORMAT = 2
TRAINING_RECORD_NAME = "training.json"


def write_training_record(
    path: Path,
    model_directories: list[Path],
    inventory: Inventory,
    slides: pd.DataFrame,
    previous_record: dict[str, Any],
) -> None:
    """Write to `path` the record of the models that were trained on `slides`.

    It lists every slide of their patients, also unused ones, after the entries of `previous_record`.
    """
    patient_slides = inventory.slides.merge(slides[["cohort", "patient"]].drop_duplicates())
    cohorts = [inventory.study.settings.cohorts[name] for name in patient_slides.cohort.unique()]
    # A cohort without hospital settings has its name as its hospital.
    hospitals = slides.hospital[slides.hospital != slides.cohort.str.upper()]
    new_entries = {
        "patient_patterns": [cohort.patient_pattern for cohort in cohorts if cohort.patient_pattern],
        "slides": patient_slides[["patient", "slide", "scan"]].to_dict("records"),
        "hospitals": sorted(set(hospitals)),
        "embeddings": _hash_cached_features(inventory, slides),
    }
    model_digests = [hash_file(directory / "model.json") for directory in model_directories]
    record = previous_record | {"format": TRAINING_RECORD_FORMAT, "models": model_digests}
    for key, entries in new_entries.items():
        record[key] = previous_record.get(key, []) + entries
    write_json(path, record)


def read_training_record(model_directory: Path) -> dict[str, Any]:
    """Return a model's training record; empty if the model was moved out of its study, or replaced."""
    target_directory = model_directory.resolve().parent
    if target_directory.name == "methods":
        target_directory = target_directory.parent
    record_path = target_directory / TRAINING_RECORD_NAME
    metadata_path = model_directory / "model.json"
    record = read_json(record_path) if record_path.is_file() and metadata_path.is_file() else {}
    if not record or hash_file(metadata_path) not in record.get("models", ()):
        return {}
    return _upgrade_training_record(record)


def match_training_patients(record: dict[str, Any], slides: Iterable[tuple[str, str, str]]) -> list[str]:
    """Return the patient in `record` to whom each of `slides` belongs, or an empty string if there is none.

    A slide is a tuple of its name, its `scan` digest and its patient. It is matched by that digest, its
    patient, an id in its name, or its name, in that order.
    """
    recorded_slides = record.get("slides", [])
    hashed_slides = [*recorded_slides, *record.get("embeddings", [])]
    patients_by_scan = {slide["scan"]: slide["patient"] for slide in hashed_slides if slide["scan"]}
    patients_by_key = {normalize_id(slide["patient"]): slide["patient"] for slide in recorded_slides}
    slides_by_name = {_get_base_name(slide["slide"]): slide for slide in recorded_slides}
    patterns = record.get("patient_patterns", [])
    matches = []
    for name, scan, patient in slides:
        patient_ids = [patient, *(extract_patient_id(name, pattern) for pattern in patterns)]
        if barcode := parse_barcode(name):
            patient_ids.append(barcode.patient)
        candidates = [patients_by_scan.get(scan)]
        candidates += [patients_by_key.get(normalize_id(value)) for value in patient_ids if value]
        # Two laboratories can both have a slide "1", so a name counts only if pixels cannot be compared.
        name_match = slides_by_name.get(_get_base_name(name))
        if name_match and not (_is_pixel_digest(scan) and _is_pixel_digest(name_match["scan"])):
            candidates.append(name_match["patient"])
        matches.append(next(filter(None, candidates), ""))
    return matches


def _upgrade_training_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with institutions in place of TCGA site codes, which 0.5 and earlier stored."""
    institutions = {}
    for slide in record.get("slides", ()):
        if site_code := get_site_code(slide["patient"]):
            institutions[site_code] = resolve_hospital(slide["patient"], site_code)
    hospitals = {institutions.get(name, name) for name in record.get("hospitals", ())}
    return record | {"hospitals": sorted(hospitals)}


def _hash_cached_features(inventory: Inventory, slides: pd.DataFrame) -> list[dict[str, str]]:
    """Return the patient and digest of each slide's cached features, which `export-features` writes."""
    entries = []
    for directory in sorted((inventory.study.paths.derived / "features").glob("*/")):
        for patient, store_key in zip(slides.patient, slides.store, strict=True):
            path = directory / f"{store_key}.npy"
            if is_valid_array_file(path):
                entries.append({"patient": patient, "scan": hash_features(np.load(str(path), mmap_mode="r"))})
    return entries


def _is_pixel_digest(scan: str) -> bool:
    """Return whether `scan` identifies a slide. Features differ between two extractions from one slide."""
    return bool(scan) and not scan.startswith(DIGEST_PREFIX)


def _get_base_name(name: str) -> str:
    """Return a slide's normalized name without its directories and UUID suffix."""
    return UUID_SUFFIX_PATTERN.sub("", normalize_slide_name(name).rpartition("/")[2])

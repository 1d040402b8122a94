"""Why a slide or patient is left out: a code, and a detail.

Tables hold the code in `reason_code` and the detail in `reason`. A detail can contain ids and paths, so
figures and the supplement show only the code's label. Control flow depends only on the code.
"""

from enum import StrEnum

import pandas as pd


class ReasonCode(StrEnum):
    """Why a slide or patient is left out. The values are stored in result tables and GDC records."""

    EXCLUDED = "excluded"
    NOT_INCLUDED = "not_included"
    NO_FOLD = "no_fold"
    NO_FILE = "no_file"
    NO_PATIENT = "no_patient"
    NOT_IN_SLIDE_TABLE = "not_in_slide_table"
    PATTERN_MISMATCH = "pattern_mismatch"
    UNSUPPORTED_FORMAT = "unsupported_format"
    CONTROL_SAMPLE = "control_sample"
    NO_OUTLINE = "no_outline"
    DUPLICATE = "duplicate"
    OTHER_STAIN = "other_stain"
    MISSING_FILE = "missing_file"
    DOWNLOAD_FAILED = "download_failed"
    UNREADABLE = "unreadable"
    READER_CRASHED = "reader_crashed"
    RESOLUTION_OUTLIER = "resolution_outlier"
    NOT_BRIGHTFIELD = "not_brightfield"
    GRAYSCALE = "grayscale"
    NO_TISSUE = "no_tissue"
    NO_SLIDE = "no_slide"
    NO_USABLE_SLIDE = "no_usable_slide"
    NO_TUMOR_SLIDE = "no_tumor_slide"
    NO_LABEL = "no_label"
    PREPARATION_MISMATCH = "preparation_mismatch"
    DROPPED_IN_NOTEBOOK = "dropped_in_notebook"
    IN_TRAINING = "in_training"
    OTHER = "other"


# A label is also the default detail. Rewording one that slides.csv holds makes `make` rerun notebook 01.
REASON_LABELS: dict[str, str] = {
    ReasonCode.EXCLUDED: "excluded by the authors",
    ReasonCode.NOT_INCLUDED: "inclusion criteria not met",
    ReasonCode.NO_FOLD: "no fold assigned",
    ReasonCode.NO_FILE: "no file",
    ReasonCode.NO_PATIENT: "no patient in the slide table",
    ReasonCode.NOT_IN_SLIDE_TABLE: "not in the slide table",
    ReasonCode.PATTERN_MISMATCH: "its name does not match patient_pattern",
    ReasonCode.UNSUPPORTED_FORMAT: "unsupported file format",
    ReasonCode.CONTROL_SAMPLE: "a control sample, by its TCGA sample code",
    ReasonCode.NO_OUTLINE: "no outline",
    ReasonCode.DUPLICATE: "a copy of another slide",
    ReasonCode.OTHER_STAIN: "not H&E",
    ReasonCode.MISSING_FILE: "file missing since an earlier run",
    ReasonCode.DOWNLOAD_FAILED: "the download failed",
    ReasonCode.UNREADABLE: "unreadable or invalid file",
    ReasonCode.READER_CRASHED: "the slide reader crashed",
    ReasonCode.RESOLUTION_OUTLIER: "implausible resolution",
    ReasonCode.NOT_BRIGHTFIELD: "not a brightfield scan",
    ReasonCode.GRAYSCALE: "a grayscale scan",
    ReasonCode.NO_TISSUE: "no usable tissue",
    ReasonCode.NO_SLIDE: "no slide",
    ReasonCode.NO_USABLE_SLIDE: "no usable slide",
    ReasonCode.NO_TUMOR_SLIDE: "no tumor slide",
    ReasonCode.NO_LABEL: "no label",
    ReasonCode.PREPARATION_MISMATCH: "frozen and paraffin sections are not trained against each other",
    ReasonCode.DROPPED_IN_NOTEBOOK: "left out in a notebook",
    ReasonCode.IN_TRAINING: "used to train or recalibrate the model",
    ReasonCode.OTHER: "another reason",
}
# The details of these quote the study file's `exclude`, `include` and `fold`.
SELECTION_CODES = {ReasonCode.EXCLUDED, ReasonCode.NOT_INCLUDED, ReasonCode.NO_FOLD}
# A slide with one of these has the status `failed`, and counts toward `run.max_failed_share`.
FAILURE_CODES = {
    ReasonCode.MISSING_FILE,
    ReasonCode.DOWNLOAD_FAILED,
    ReasonCode.UNREADABLE,
    ReasonCode.READER_CRASHED,
    ReasonCode.RESOLUTION_OUTLIER,
    ReasonCode.NOT_BRIGHTFIELD,
    ReasonCode.GRAYSCALE,
    ReasonCode.NO_TISSUE,
}
# How each detail began in the releases whose `slides.csv` has no `reason_code`. The first match counts.
LEGACY_PREFIXES = {
    "excluded, ": ReasonCode.EXCLUDED,
    "not included, ": ReasonCode.NOT_INCLUDED,
    "no file": ReasonCode.NO_FILE,
    "no patient in the slide table": ReasonCode.NO_PATIENT,
    "not in the slide table": ReasonCode.NOT_IN_SLIDE_TABLE,
    "its name does not match": ReasonCode.PATTERN_MISMATCH,
    "a control sample": ReasonCode.CONTROL_SAMPLE,
    "no outline": ReasonCode.NO_OUTLINE,
    "a copy: ": ReasonCode.DUPLICATE,
    "gone: ": ReasonCode.MISSING_FILE,
    "reading it killed the process": ReasonCode.READER_CRASHED,
    "its header says": ReasonCode.RESOLUTION_OUTLIER,
    "not a brightfield scan": ReasonCode.NOT_BRIGHTFIELD,
    "not H&E: the slide is gray": ReasonCode.GRAYSCALE,
    "not H&E": ReasonCode.OTHER_STAIN,
    "no usable tissue": ReasonCode.NO_TISSUE,
}

Reason = dict[str, str]  # the values of `reason` and `reason_code` in one row
NO_REASON: Reason = {"reason": "", "reason_code": ""}


def make_reason(code: ReasonCode, detail: str = "") -> Reason:
    """Return a row's `reason` and `reason_code`. `detail` defaults to the label of `code`."""
    return {"reason": detail or REASON_LABELS[code], "reason_code": code.value}


def set_reasons(slides: pd.DataFrame, reasons: dict[int, Reason]) -> None:
    """Write `reasons`, by row index, into `slides` in place."""
    for index, reason in reasons.items():
        for column, value in reason.items():
            slides.at[index, column] = value


def get_reason_label(code: str) -> str:
    """Return the fixed text of `code`: empty for no code, and that of `OTHER` for an unknown one."""
    return REASON_LABELS.get(code, REASON_LABELS[ReasonCode.OTHER]) if code else ""


def get_reason_status(code: str) -> str:
    """Return the `status` of a slide that is left out with `code`."""
    return "failed" if code in FAILURE_CODES else "excluded"


def drop_details(flow: pd.DataFrame) -> pd.DataFrame:
    """Return the sample flow with each code's label as `reason`, and one row for each code of a step."""
    flow = flow.assign(reason=flow.reason_code.map(get_reason_label))
    columns = ["cohort", "step", "unit", "reason", "reason_code"]
    return flow.groupby(columns, sort=False)[["n"]].sum().reset_index()


def upgrade_slides_table(slides: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a `slides.csv` with `reason_code`, which 0.5.0 and earlier did not store."""
    if "reason_code" in slides:
        return slides.assign(reason_code=slides.reason_code.fillna(""))
    return slides.assign(reason_code=list(map(_infer_legacy_code, slides.status, slides.reason)))


def _infer_legacy_code(status: str, detail: str) -> str:
    """Return the reason code of a row that has only its `status` and its `reason` text, `detail`."""
    if status == "ok":
        return ""
    for prefix, code in LEGACY_PREFIXES.items():
        if detail.startswith(prefix):
            return code.value
    return ReasonCode.UNREADABLE.value if status == "failed" else ReasonCode.UNSUPPORTED_FORMAT.value

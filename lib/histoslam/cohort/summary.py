"""Summaries of a study's patients: the cohort table, the exclusion table and the sample flow.

A `slides` parameter holds the rows of slides.csv.
"""

from typing import Any

import pandas as pd

from histoslam.cohort.covariates import (
    MISSING_LEVEL,
    OTHER_LEVEL,
    get_covariates,
    parse_categorical_covariate,
)
from histoslam.cohort.inventory import Inventory
from histoslam.cohort.labels import parse_numeric_covariate
from histoslam.cohort.reasons import (
    FAILURE_CODES,
    REASON_LABELS,
    SELECTION_CODES,
    Reason,
    ReasonCode,
    get_reason_label,
    make_reason,
)
from histoslam.constants import NUMBER_KIND
from histoslam.utils.text import normalize_id

EXCLUSION_COLUMNS = ["cohort", "target", "patient", "slide", "reason", "reason_code"]


def make_cohort_table(inventory: Inventory, slides: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """Return the baseline characteristics (a paper's Table 1) of the patients who have a tiled slide.

    There is a column for each cohort or, if `by` names a target, for each cohort and class of that target.
    """
    study = inventory.study
    columns = {}
    for cohort_name, cohort_slides in slides[slides.status == "ok"].groupby("cohort", sort=False):
        if by is None:
            columns[cohort_name] = _summarize_group(inventory, cohort_name, cohort_slides, cohort_slides, by)
            continue
        labels = cohort_slides.patient.map(inventory.labels.get((cohort_name, by), {}))
        for label in study.get_classes(by):
            class_slides = cohort_slides[labels == label]
            if len(class_slides):
                heading = f"{cohort_name}: {study.name_of(by, label)}"
                columns[heading] = _summarize_group(inventory, cohort_name, class_slides, cohort_slides, by)
    # A row's key is (feature, value). Features keep their order, each with its missing values last.
    keys = list(dict.fromkeys(key for column in columns.values() for key in column))
    features = [feature for feature, _ in keys]
    keys.sort(key=lambda key: (features.index(key[0]), key[1] == MISSING_LEVEL))
    rows = []
    for key in keys:
        entries = [column.get(key, "–") for column in columns.values()]
        rows.append((*key, *entries))
    return pd.DataFrame(rows, columns=["Feature", "Value", *columns])


def summarize_covariate(values: list[str], selected_rows: Any = slice(None)) -> dict[str, str]:
    """Return a numeric covariate's median and IQR, or the count of each level, as text by row label.

    The statistics cover `selected_rows`, a boolean mask or a slice. All `values` determine whether the
    covariate is numeric, and which levels it has.
    """
    texts = pd.Series(values, dtype=str)
    selected_texts = texts[selected_rows]
    numbers = parse_numeric_covariate(texts)
    summary = {}
    if numbers is None:
        levels = parse_categorical_covariate(texts)[selected_rows]
    else:
        summary["median (IQR)"] = _format_median(numbers[selected_rows])
        unparsed_texts = selected_texts[numbers.isna()[selected_rows]]
        levels = unparsed_texts.map(lambda text: OTHER_LEVEL if text else MISSING_LEVEL)
    sorted_levels = sorted(
        set(levels), key=lambda level: (level == MISSING_LEVEL, level == OTHER_LEVEL, normalize_id(level))
    )
    for level in sorted_levels:
        summary[level] = _format_count((levels == level).sum(), len(selected_texts))
    return summary


def make_exclusion_table(
    inventory: Inventory, slides: pd.DataFrame, scores: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return a row, with the reason, for every slide and patient that an analysis leaves out.

    An empty `target` means all targets, and an empty `slide` the whole patient. With the patient `scores`,
    labeled patients who have no score are listed too.
    """
    rows = slides[slides.status != "ok"].assign(target="")[EXCLUSION_COLUMNS].to_dict("records")

    def add_row(cohort: str, target: str, patient: str, reason: Reason, slide: str = "") -> None:
        rows.append({"cohort": cohort, "target": target, "patient": patient, "slide": slide, **reason})

    for group_key, cohort_slides in slides.groupby("cohort", sort=False):
        cohort = str(group_key)
        tiled_slides = cohort_slides[cohort_slides.status == "ok"]
        for patient in inventory.patients_without_slide[cohort]:
            add_row(cohort, "", patient, make_reason(ReasonCode.NO_SLIDE))
        reasons = _get_patient_reasons(cohort_slides, inventory.patients_without_slide[cohort])
        for patient in sorted(set(reasons) - set(tiled_slides.patient)):
            add_row(cohort, "", patient, reasons[patient])
        for target in inventory.targets:
            mismatched_slides = inventory.select_mismatched_slides(target)
            for row in mismatched_slides[mismatched_slides.cohort == cohort].itertuples():
                add_row(cohort, target, row.patient, make_reason(ReasonCode.PREPARATION_MISMATCH), row.slide)
        patients_with_tumor = set(tiled_slides.patient[tiled_slides.tissue == "tumor"])
        for target in inventory.study.settings.targets:
            labels = inventory.labels.get((cohort, target), {})
            scored_patients = _get_scored_patients(scores, target, cohort)
            for patient in tiled_slides.patient.unique():
                if patient not in patients_with_tumor:
                    add_row(cohort, target, patient, make_reason(ReasonCode.NO_TUMOR_SLIDE))
                elif not labels.get(patient):
                    add_row(cohort, target, patient, make_reason(ReasonCode.NO_LABEL))
                elif scored_patients and patient not in scored_patients:
                    add_row(cohort, target, patient, make_reason(ReasonCode.DROPPED_IN_NOTEBOOK))
    return pd.DataFrame(rows, columns=EXCLUSION_COLUMNS)


def make_sample_flow(inventory: Inventory, slides: pd.DataFrame, exclusions: pd.DataFrame) -> pd.DataFrame:
    """Return the counts at each step from the tables to the analyses: `listed`, `tiled` or a target.

    `exclusions` comes from `make_exclusion_table`. A row without a `reason` is a step's total. Otherwise
    `reason` is the label of `reason_code`, except that each criterion of the study file has a separate row.
    """
    codes = exclusions.reason_code.where(exclusions.reason_code.isin(REASON_LABELS), ReasonCode.OTHER.value)
    reasons = exclusions.reason.where(codes.isin(SELECTION_CODES), codes.map(get_reason_label))
    exclusions = exclusions.assign(reason=reasons, reason_code=codes)
    rows = []
    for cohort, cohort_slides in slides.groupby("cohort", sort=False):
        tiled_slides = cohort_slides[cohort_slides.status == "ok"]
        patient_count = tiled_slides.patient.nunique()
        cohort_exclusions = exclusions[exclusions.cohort == cohort]
        excluded_patients = cohort_exclusions[cohort_exclusions.slide == ""]
        totals = [
            ("listed", "patients", patient_count + (excluded_patients.target == "").sum()),
            ("listed", "slides", len(cohort_slides)),
            ("tiled", "patients", patient_count),
            ("tiled", "slides", len(tiled_slides)),
        ]
        for target in inventory.study.settings.targets:
            totals.append((target, "patients", patient_count - (excluded_patients.target == target).sum()))
        rows += [(cohort, step, unit, "", count, "") for step, unit, count in totals]
        groups = cohort_exclusions.groupby(["target", cohort_exclusions.slide != "", "reason", "reason_code"])
        for (target, is_slide, reason, code), group in groups:
            unit = "slides" if is_slide else "patients"
            rows.append((cohort, target or "tiled", unit, reason, len(group), code))
    return pd.DataFrame(rows, columns=["cohort", "step", "unit", "reason", "n", "reason_code"])


def _summarize_group(
    inventory: Inventory,
    cohort_name: str,
    slides: pd.DataFrame,
    cohort_slides: pd.DataFrame,
    grouping_target: str | None,
) -> dict[tuple[str, str], str]:
    """Return the cohort table's column for `slides`, a subset of `cohort_slides`, by (feature, value)."""
    study = inventory.study
    patients = slides.patient.unique()
    column = {("Patients", ""): f"{len(patients):,}"}
    for tissue in ("tumor", "normal"):
        column["Slides", tissue] = f"{(slides.tissue == tissue).sum():,}"
    column["Tiles", ""] = f"{slides.n_tiles.sum():,}"
    cohort_patients = cohort_slides.drop_duplicates("patient")
    is_in_group = cohort_patients.patient.isin(patients).to_numpy()
    for covariate, values in get_covariates(inventory, cohort_patients).items():
        for level, text in summarize_covariate(values.tolist(), is_in_group).items():
            column[covariate, level] = text
    for target in study.settings.targets:
        if target == grouping_target:
            continue
        feature = study.name_of(target)
        is_numeric = study.get_target_kind(target) == NUMBER_KIND
        numbers = pd.Series(inventory.values.get((cohort_name, target), {}), dtype=float).reindex(patients)
        if numbers.count():
            column[feature, "median (IQR)" if is_numeric else "time, median (IQR)"] = _format_median(numbers)
        label_by_patient = inventory.labels.get((cohort_name, target), {})
        labels = [label_by_patient.get(patient, "") for patient in patients]
        classes = () if is_numeric else study.get_classes(target)
        for label in (*classes, ""):
            level = study.name_of(target, label) or MISSING_LEVEL
            column[feature, level] = _format_count(labels.count(label), len(labels))
    return column


def _format_count(count: int, total: int) -> str:
    """Return `count` with its percentage of `total`."""
    return f"{count:,} ({count / total:.0%})"


def _format_median(numbers: pd.Series) -> str:
    """Return the median of `numbers` with their interquartile range."""
    lower_quartile, median, upper_quartile = numbers.quantile([0.25, 0.5, 0.75])
    return f"{median:.4g} ({lower_quartile:.4g}–{upper_quartile:.4g})"


def _get_patient_reasons(slides: pd.DataFrame, patients_without_slide: list[str]) -> dict[str, Reason]:
    """Return the reason that applies to each patient of one cohort's `slides` who has no `ok` slide."""
    deselected_slides = slides[slides.reason_code.isin(SELECTION_CODES)]
    reasons = {
        row.patient: make_reason(ReasonCode(row.reason_code), row.reason)
        for row in deselected_slides.itertuples()
    }
    unusable_slides = slides[slides.reason_code.isin({ReasonCode.OTHER_STAIN, *FAILURE_CODES})]
    counted_keys = set(map(normalize_id, patients_without_slide))
    patients = [patient for patient in unusable_slides.patient if normalize_id(patient) not in counted_keys]
    return reasons | dict.fromkeys(patients, make_reason(ReasonCode.NO_USABLE_SLIDE))


def _get_scored_patients(scores: pd.DataFrame | None, target: str, cohort_name: str) -> set[str]:
    """Return the patients with a score for `target`, in the cohort or in a pooled cohort that includes it."""
    if scores is None:
        return set()
    names = [name for name in scores.cohort.unique() if cohort_name in name.split("+")]
    return set(scores.patient[(scores.target == target) & scores.cohort.isin(names)])

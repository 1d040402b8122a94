"""Validation of the arguments of `Bags.from_arrays`, and their conversion to the fields of `Bags`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import ValidationError

from histoslam.cohort.labels import split_at_median
from histoslam.config.cohorts import parse_fold_numbers
from histoslam.config.fields import format_validation_error
from histoslam.config.schema import MethodOptions, Training
from histoslam.constants import (
    CLASSES_KIND,
    NORMAL,
    NUMBER_KIND,
    SURVIVAL_KIND,
    TUMOR_TARGET,
    UNKNOWN_HOSPITAL,
)
from histoslam.exceptions import InputError, format_list
from histoslam.features.cache import ArrayFeatures
from histoslam.utils.text import clean_cell, merge_spellings, normalize_id

COHORT_NAME = "train"
BINARY_CLASSES = ("1", "0")
OUTCOME_CLASSES = {NUMBER_KIND: ("high", "low"), SURVIVAL_KIND: ("event", "no event")}


def make_options(seed: int, training: Mapping[str, Any]) -> MethodOptions:
    """Return the default options with `seed` and the `training` keys. Raise `InputError` if invalid."""
    try:
        return MethodOptions(seed=seed, training=Training(**training))
    except ValidationError as error:
        raise InputError(format_validation_error(error, "Bags.from_arrays")) from None


def concatenate_features(
    features: Sequence[ArrayLike], table: pd.DataFrame, slide_count: int
) -> tuple[ArrayFeatures, pd.DataFrame]:
    """Return the `features` of the slides in `table` as one source, and `table` with `n_tiles` and `store`.

    The index of `table` holds positions in `features`, which must have `slide_count` arrays.
    """
    if len(features) != slide_count:
        raise InputError(f"features has {len(features)} arrays, but slides has {slide_count} rows.")
    arrays = {
        index: np.asarray(array, np.float32) for index, array in enumerate(features) if index in table.index
    }
    feature_shape = arrays[table.index[0]].shape[-1:]
    for index, array in arrays.items():
        if array.ndim != 2 or not array.size or array.shape[1:] != feature_shape:
            raise InputError(
                f"features[{index}] has shape {array.shape}, but each array must be tiles × features, with "
                "at least one tile and the same number of features."
            )
        if not np.isfinite(array).all():
            raise InputError(f"features[{index}] holds NaN or infinite values.")
    table = table.assign(n_tiles=list(map(len, arrays.values())), store=table.slide).reset_index(drop=True)
    first_rows = table.n_tiles.cumsum() - table.n_tiles
    store_offsets = dict(zip(table.store, first_rows, strict=True))
    return ArrayFeatures(np.concatenate(list(arrays.values())), store_offsets=store_offsets), table


def make_slide_table(
    slides: pd.DataFrame, classes: Sequence[object] | None, kind: str, target: str
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return the labeled rows of `slides` in the form of `Bags.slides`, and the target's classes.

    The table is indexed by position in `slides`. It has a `fold` only if `slides` has one. The
    parameters are those of `Bags.from_arrays`. Raise `InputError` if any is invalid.
    """
    if kind not in (CLASSES_KIND, NUMBER_KIND, SURVIVAL_KIND):
        raise InputError(
            f"kind is {kind!r}, but must be {CLASSES_KIND!r}, {NUMBER_KIND!r} or {SURVIVAL_KIND!r}."
        )
    required_columns = ("patient", "label", "time") if kind == SURVIVAL_KIND else ("patient", "label")
    for column in required_columns:
        if column not in slides:
            raise InputError(f"slides has no column {column!r}. Its columns: {format_list(slides.columns)}.")
    values = slides.reset_index(drop=True).astype(object).map(_format_value)
    table = _read_identities(values)
    class_names: tuple[str, ...]
    if target == TUMOR_TARGET:
        table["class"] = table.tissue
        class_names = ("tumor", "normal")
    else:
        tumor_values = values.assign(patient=table.patient)[table.tissue == "tumor"]
        labels, class_names = _read_labels(tumor_values, classes, kind)
        table = table.join(labels)
        table.loc[table.tissue == "normal", "class"] = NORMAL
        table = table.dropna(subset="class")
    if table.empty:
        raise InputError("slides has no row with a label.")
    if "fold" in values:
        folds = _get_patient_values(values.fold.map(normalize_id), table.patient, "fold")
        if missing := set(table.patient) - set(folds):
            raise InputError(f"slides.fold is missing for the patients {format_list(sorted(missing))}.")
        table["fold"] = table.patient.map(parse_fold_numbers(folds, "slides.fold"))
    return table, class_names


def _format_value(value: object) -> str:
    """Return `value` as text, in which True, 1 and 1.0 are equal and a missing value is empty."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else repr(float(value)).removesuffix(".0")
    return "" if value is pd.NA else clean_cell(value)


def _read_identities(values: pd.DataFrame) -> pd.DataFrame:
    """Return each slide's cohort, patient, name, tissue and hospital."""
    is_missing = values.patient == ""
    if is_missing.any():
        raise InputError(f"slides.patient is missing in the rows {format_list(values.index[is_missing])}.")
    # Ids that are equal when normalized all get the first one's spelling.
    patients = values.patient.groupby(values.patient.map(normalize_id)).transform("first")
    table = pd.DataFrame({"cohort": COHORT_NAME, "patient": patients, "slide": values.index.astype(str)})
    table["tissue"] = values.tissue.map(normalize_id) if "tissue" in values else "tumor"
    if unknown := set(table.tissue) - {"tumor", "normal"}:
        raise InputError(f"slides.tissue holds {sorted(unknown)}, but must be 'tumor' or 'normal'.")
    table["hospital"] = COHORT_NAME.upper()
    if "hospital" in values:
        names = values.hospital.map(merge_spellings(values.hospital))
        table["hospital"] = patients.map(_get_patient_values(names, patients, "hospital"))
    return table.fillna({"hospital": UNKNOWN_HOSPITAL})


def _read_labels(
    values: pd.DataFrame, classes: Sequence[object] | None, kind: str
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return each row's `class`, with the `value` of a number or a survival time; and the class names."""
    patients = values.patient
    if kind == NUMBER_KIND:
        numbers = _read_numbers(values, "label")
        labels = {"class": patients.map(split_at_median(numbers)), "value": patients.map(numbers)}
        return pd.DataFrame(labels), OUTCOME_CLASSES[kind]

    label_values = _resolve_classes(set(values.label) - {""}, classes, kind)
    class_names = OUTCOME_CLASSES.get(kind, label_values)
    names = dict(zip(label_values, class_names, strict=True))
    row_classes = patients.map(_get_patient_values(values.label, patients, "label")).map(names)
    if kind == CLASSES_KIND:
        return row_classes.to_frame("class"), class_names

    times = patients.map(_read_numbers(values, "time"))
    is_invalid = row_classes.notna() & ~(times >= 0)
    if is_invalid.any():
        raise InputError(
            f"slides.time is missing or below 0 for {format_list(patients[is_invalid].unique())}."
        )
    return pd.DataFrame({"class": row_classes, "value": times}), class_names


def _resolve_classes(labels: set[str], classes: Sequence[object] | None, kind: str) -> tuple[str, ...]:
    """Return the label of each class, the positive one first. Raise unless they include all of `labels`."""
    if classes is None:
        if labels <= set(BINARY_CLASSES):
            return BINARY_CLASSES
        raise InputError(
            f"slides.label holds {format_list(map(repr, sorted(labels)))}. List them in `classes`, the "
            "positive class or the event first; or pass kind='number'."
        )
    names = tuple(map(_format_value, classes))
    has_valid_count = len(names) == 2 if kind == SURVIVAL_KIND else len(names) >= 2
    has_duplicates = len(set(names)) < len(names)
    if not has_valid_count or has_duplicates or NORMAL in names or "" in names:
        raise InputError(
            f"classes is {classes!r}, but needs two different labels or, for kind='classes', more. "
            f"{NORMAL!r} is reserved for normal slides."
        )
    if unknown := labels - set(names):
        raise InputError(
            f"slides.label holds {format_list(map(repr, sorted(unknown)))}, not in classes={classes!r}."
        )
    return names


def _read_numbers(values: pd.DataFrame, column: str) -> dict[str, float]:
    """Return the number in `column` of each patient who has one."""
    texts = pd.Series(_get_patient_values(values[column], values.patient, column), dtype=object)
    is_number = np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float))
    if not is_number.all():
        invalid_values = format_list(map(repr, texts[~is_number]))
        raise InputError(f"slides.{column} holds {invalid_values}, which are not numbers.")
    return texts.map(float).to_dict()


def _get_patient_values(values: pd.Series, patients: pd.Series, column: str) -> dict[str, str]:
    """Return the one value of each patient who has one. Raise if a patient's slides disagree."""
    groups = values[values != ""].groupby(patients)
    is_conflict = groups.nunique() > 1
    if is_conflict.any():
        conflicts = is_conflict.index[is_conflict]
        raise InputError(
            f"slides.{column} differs among the slides of the patients {format_list(conflicts)}."
        )
    return groups.first().to_dict()

"""Assigning slides to cross-validation folds, grouped by patient or by hospital."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from histoslam.constants import NORMAL, SURVIVAL_KIND
from histoslam.exceptions import InputError
from histoslam.utils.io import random_for


def assign_folds(slides: pd.DataFrame, *, fold_count: int, seed: int) -> pd.Series:
    """Return each slide's fold, from 1 to `fold_count`. All slides of a patient share a fold.

    `slides` needs the columns `patient`, `tissue` and `class`. Patients are assigned greedily, those with
    normal slides first, each to the fold with the fewest patients of their class. That balances both the
    labels and the normal slides, which stratifying on one column does not guarantee.
    """
    tumor_slides = slides[slides.tissue == "tumor"]
    labels = dict(zip(tumor_slides.patient, tumor_slides["class"], strict=True))
    patients_with_normal = set(slides.patient[slides.tissue == "normal"])
    patients = sorted(set(slides.patient))
    random_for(seed, "folds").shuffle(patients)
    patients.sort(key=lambda patient: (patient not in patients_with_normal, labels.get(patient, "")))

    label_counts: Counter[tuple[int, str]] = Counter()
    fold_sizes: Counter[int] = Counter()
    fold_by_patient = {}
    for patient in patients:
        label = labels.get(patient, "")
        candidates = [
            (label_counts[fold, label], fold_sizes[fold], fold) for fold in range(1, fold_count + 1)
        ]
        _, _, fold = min(candidates)
        label_counts[fold, label] += 1
        fold_sizes[fold] += 1
        fold_by_patient[patient] = fold
    return slides.patient.map(fold_by_patient).astype(int)


def assign_hospital_folds(
    slides: pd.DataFrame, *, fold_count: int, seed: int, classes: Sequence[str] = ()
) -> pd.Series | None:
    """Return each slide's fold, from 1, such that all slides of a hospital share a fold.

    Return None if a training set would have fewer than `fold_count` patients of one of `classes`. By default
    these are all classes but `NORMAL`, which a model does not require.
    """
    counts = _count_patients(slides)
    fractions = counts / counts.sum()
    # Hospitals are assigned greedily by descending size, each to the fold with the least of its classes.
    # The jitter makes that order depend on `seed`.
    jitter = np.random.default_rng(seed % 2**64).uniform(0.5, 1.5, len(fractions))
    jittered_sizes = fractions.sum(axis=1) * jitter
    fold_fractions = np.zeros((fold_count, fractions.shape[1]))
    fold_by_hospital = {}
    for hospital in jittered_sizes.sort_values(ascending=False).index:
        hospital_fractions = fractions.loc[hospital].to_numpy()
        overlaps = fold_fractions @ hospital_fractions
        fold_index = int(np.argmin(overlaps + 1e-6 * fold_fractions.sum(axis=1)))  # ties: the smallest fold
        fold_fractions[fold_index] += hospital_fractions
        fold_by_hospital[hospital] = fold_index + 1
    training_counts = counts.sum() - counts.groupby(fold_by_hospital).sum()
    if (training_counts[_select_required_columns(counts, classes)] < fold_count).any(axis=None):
        return None
    return slides.hospital.map(fold_by_hospital)


def describe_missing_hospital_folds(
    slides: pd.DataFrame, fold_count: int, classes: Sequence[str] = ()
) -> str:
    """Return the reason why `assign_hospital_folds` returned None for the same arguments."""
    counts = _count_patients(slides[slides["class"] != NORMAL])
    if len(counts) < 2:
        return "the patients are not known to come from more than one hospital"
    training_counts = (counts.sum() - counts)[_select_required_columns(counts, classes)].stack()
    if training_counts.min() >= fold_count:
        return (
            f"no grouping of whole hospitals was found that leaves {fold_count} patients of each class to "
            "train on"
        )
    hospital, class_name = training_counts.idxmin()
    return (
        f"{counts.loc[hospital, class_name]} of the {counts[class_name].sum()} patients of the class "
        f"{class_name} come from {hospital}, and training without it needs {fold_count}"
    )


def has_normal_class(slides: pd.DataFrame, fold_count: int) -> bool:
    """Return whether `slides` has normal slides of at least `fold_count` patients, as SLAM needs."""
    return slides.patient[slides["class"] == NORMAL].nunique() >= fold_count


def require_enough_patients(
    slides: pd.DataFrame, classes: Sequence[str], kind: str, fold_count: int, source: str
) -> None:
    """Raise `InputError`, naming `source`, if a required class has fewer patients than `fold_count`."""
    counts = slides.groupby("class").patient.nunique().reindex(classes, fill_value=0)
    if counts[list(get_required_classes(classes, kind))].min() < fold_count:
        summary = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise InputError(f"{source} has too few training patients for {fold_count} folds: {summary}.")


def get_required_classes(classes: Sequence[str], kind: str) -> tuple[str, ...]:
    """Return the `classes` that every training set needs. Survival needs events, but no censored patients."""
    return tuple(classes[:1] if kind == SURVIVAL_KIND else classes)


def _count_patients(slides: pd.DataFrame) -> pd.DataFrame:
    """Return patient counts, with a row for each hospital and a column for each class."""
    return slides.groupby(["hospital", "class"]).patient.nunique().unstack(fill_value=0)


def _select_required_columns(counts: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    """Return the columns of `counts` that are among `classes`; if that is empty, all but `NORMAL`."""
    if classes:
        return [name for name in counts if name in classes]
    return [name for name in counts if name != NORMAL]

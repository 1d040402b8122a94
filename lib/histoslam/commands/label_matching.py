"""Matching a cohort's classes and label scale to those of a saved model."""

import re
from collections.abc import Sequence

import pandas as pd
from scipy.special import ndtri

from histoslam.config.cohorts import Target
from histoslam.constants import CLASSES_KIND, NUMBER_KIND, SURVIVAL_KIND
from histoslam.evaluation.confounders import WARNING_ALPHA, WARNING_Z, Finding
from histoslam.exceptions import InputError
from histoslam.metrics.concordance import Concordance, get_target_kind
from histoslam.utils.text import normalize_id

# A code has a meaning only within its own table: one laboratory's `1` may be another's `0`.
CODE_PATTERN = re.compile(r"[-+]?[\d.,]+|[-+]|yes|no|y|n|true|false|pos(itive)?|neg(ative)?|present|absent")
# Limits of the check that numeric labels and predictions have the same scale.
MAX_SCALE_RATIO = 4
MAX_SHIFT_IN_SD = 2
MIN_PATIENT_COUNT = 5
DIRECTION_HINTS = {
    CLASSES_KIND: "Check that the target's classes mean what the model's do",
    NUMBER_KIND: "Check that the column rises with the quantity that the model was trained on",
    SURVIVAL_KIND: "Check that `positive` lists the event, and that `time` is the time until it",
}


def match_classes(model_classes: Sequence[str], target: Target, source: str) -> list[str]:
    """Return the class of `target` for each of `model_classes`, or raise `InputError` naming `source`."""
    classes = list(target.values_by_class)
    model_terms = [_split_terms(name) for name in model_classes]
    alias_terms = [_split_terms(target.class_names.get(name, name)) for name in classes]
    name_terms = [_split_terms(name) for name in classes]
    value_terms = [set(map(normalize_id, target.values_by_class[name])) for name in classes]
    all_terms = [names | values for names, values in zip(name_terms, value_terms, strict=True)]

    order = _match_one_to_one(model_terms, alias_terms) if target.class_names else None
    if len(classes) == len(model_classes) == 2:
        order = order or _match_binary(model_terms, all_terms)
    else:
        for terms in (name_terms, all_terms, value_terms):  # in order of precedence
            order = order or _match_one_to_one(model_terms, terms)
    if order:
        return [classes[index] for index in order]

    error = f"{source}: its classes are {classes}, but the model's are {list(model_classes)}"
    if len(classes) != len(model_classes):
        raise InputError(f"{error}. Give the target {len(model_classes)} classes.")
    if len(classes) == 2:
        error += ", so a class that is positive in one is negative in the other"
    example = ", ".join(f'"{name}" = "..."' for name in classes)
    raise InputError(f"{error}. Give each the name of the model's class with class_names = {{ {example} }}.")


def _split_terms(name: str) -> set[str]:
    """Return the comparable spellings in a class name. The outer intervals of `cuts` are high and low."""
    terms = set(map(normalize_id, [name, *name.split("/")]))
    if re.fullmatch(r"-?\d\S* or more", name):
        terms.add("high")
    if re.fullmatch(r"below -?\d\S*", name):
        terms.add("low")
    return terms


def _match_one_to_one(model_terms: list[set[str]], study_terms: list[set[str]]) -> list[int] | None:
    """Return the index in `study_terms` for each model class, if shared terms pair all classes uniquely."""
    matches = []
    for terms in model_terms:
        matches.append([index for index, other_terms in enumerate(study_terms) if terms & other_terms])
    is_unique = sorted(matches) == [[index] for index in range(len(study_terms))]
    return [index for [index] in matches] if is_unique else None


def _match_binary(model_terms: list[set[str]], study_terms: list[set[str]]) -> list[int] | None:
    """Return [0, 1] for positive with positive, [1, 0] if the names are swapped, or None if ambiguous."""
    model_positive, model_negative = model_terms
    study_positive, study_negative = study_terms
    direct_matches = [model_positive & study_positive, model_negative & study_negative]
    swapped_matches = [model_positive & study_negative, model_negative & study_positive]
    if _count_names(swapped_matches) > _count_names(direct_matches):
        # One shared name does not decide: adenoma is positive against mucosa, and negative against carcinoma.
        return [1, 0] if all(swapped_matches) else None
    # Swapped codes may mean another coding, or the same coding with the other class as positive.
    return None if all(swapped_matches) and not any(direct_matches) else [0, 1]


def _count_names(term_sets: list[set[str]]) -> int:
    """Return the number of terms that are names, and not codes such as `1` or `yes`."""
    return sum(not CODE_PATTERN.fullmatch(term) for terms in term_sets for term in terms)


def check_labels(rows: pd.DataFrame) -> list[Finding]:
    """Return findings on the scale and direction of the labels in `rows`: a cohort's scores of one class."""
    kind = get_target_kind(rows)
    findings = [_check_scale(rows)] if kind == NUMBER_KIND else []
    concordance = Concordance.from_rows(rows)
    if concordance.z < -WARNING_Z:
        text = f"The model ranks these patients in reverse, at {concordance}. {DIRECTION_HINTS[kind]}."
        findings.append(Finding("label_direction", text, is_warning=True))
    return findings


def _has_other_scale(labels: pd.Series, predictions: pd.Series) -> bool:
    """Return whether `labels` lie far from `predictions`, or are several times smaller or larger.

    A weak model's predictions shrink to the mean, so labels that only vary more are no evidence.
    """
    shift = abs(labels.mean() - predictions.mean())
    is_shifted = shift > MAX_SHIFT_IN_SD * max(labels.std(), predictions.std())
    is_smaller = MAX_SCALE_RATIO * labels.std() < predictions.std()
    is_larger = labels.abs().mean() > MAX_SCALE_RATIO * predictions.abs().mean()
    is_shift_significant = shift > -ndtri(WARNING_ALPHA / 2) * labels.sem()
    return bool(is_shifted or is_smaller or (is_larger and is_shift_significant))


def _check_scale(rows: pd.DataFrame) -> Finding:
    """Return the finding that compares the range of numeric labels with that of the predictions."""
    is_tested = len(rows) >= MIN_PATIENT_COUNT
    text = (
        f"The labels range from {rows.label.min():.3g} to {rows.label.max():.3g}, and the predictions from "
        f"{rows.score.min():.3g} to {rows.score.max():.3g}"
    )
    is_warning = is_tested and _has_other_scale(rows.label, rows.score)
    if is_warning:
        text += (
            ", so they differ in scale. If the column has another unit than the training labels, convert it: "
            "the mean absolute error depends on the unit, although the C-index does not"
        )
    return Finding("label_scale", f"{text}.", is_warning, is_tested=is_tested)

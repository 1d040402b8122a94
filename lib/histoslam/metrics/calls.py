"""Fitting thresholds, applying them to tables of scores, and the rates of the resulting calls.

A call is a bag's binary prediction for one class. A no-call is a bag for which the model abstains.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from histoslam.constants import CLASSES_KIND, NORMAL, SURVIVAL_KIND, TUMOR_TARGET
from histoslam.metrics.classification import (
    compute_calibration,
    compute_classification_rates,
    compute_effective_counts,
    compute_lower_bound,
    compute_rule_out_rates,
    count_confusion,
    find_nearest_sensitivity_threshold,
    find_sensitivity_threshold,
    find_youden_threshold,
    fit_calibration,
)
from histoslam.metrics.concordance import get_target_kind
from histoslam.metrics.variance import get_variance_inflation

# Stored names, in thresholds.csv and model.json.
THRESHOLD_COLUMNS = [
    "method",
    "class",
    "aim",  # the target sensitivity of `threshold`
    "threshold",
    "rule_out_threshold",
    "slope",  # of Platt scaling
    "intercept",
    "rule_out_aim",  # the target sensitivity of `rule_out_threshold`
    "n_positive",  # the number of positive patients that the thresholds were fitted on
    "promised_sensitivity",  # the lower confidence bound of the sensitivity at `rule_out_threshold`
]
TUMOR_RULE_COLUMNS = ["min_tumor_tiles", "min_tumor_share"]
# `min_tumor_tiles` is this quantile of the training slides' tumor tile counts, clipped to this range.
MIN_TUMOR_TILES_QUANTILE = 0.02
MIN_TUMOR_TILES_RANGE = (1, 10)
BAG_KEY = ["method", "patient", "slide"]  # within one cohort, identifies the rows of one bag's classes
PREDICTED_CLASS_PREFIX = "predicted_as_"  # plus a class name: a column of the confusion matrix in metrics.csv


def fit_call_thresholds(scores: pd.DataFrame, target_sensitivities: tuple[float, float]) -> pd.DataFrame:
    """Return the `THRESHOLD_COLUMNS` for each method and class of `scores`.

    `target_sensitivities` are those of the call threshold and of the rule-out threshold. A survival target
    has only `threshold`, the median risk score, and a numeric target has no threshold.
    """
    records = []
    for (method, class_name), rows in scores.groupby(["method", "class"], sort=False):
        record = {"method": method, "class": class_name}
        kind = get_target_kind(rows)
        if kind == CLASSES_KIND:
            record |= _fit_class_thresholds(rows, *target_sensitivities)
        elif kind == SURVIVAL_KIND:
            record["threshold"] = rows.score.median()
        records.append(record)
    return pd.DataFrame(records, columns=THRESHOLD_COLUMNS)


def _fit_class_thresholds(
    rows: pd.DataFrame, target_sensitivity: float, rule_out_sensitivity: float
) -> dict[str, float]:
    """Return the numeric `THRESHOLD_COLUMNS` for one method's `rows` of one class."""
    rule_out_threshold = find_sensitivity_threshold(rows.label, rows.score, rule_out_sensitivity)
    positives = rows[rows.label == 1]
    counts = compute_effective_counts(positives.score >= rule_out_threshold, positives.patient)
    slope, intercept = fit_calibration(rows.label, rows.score)
    return {
        "aim": target_sensitivity,
        "threshold": find_sensitivity_threshold(rows.label, rows.score, target_sensitivity),
        "rule_out_threshold": rule_out_threshold,
        "slope": slope,
        "intercept": intercept,
        "rule_out_aim": rule_out_sensitivity,
        "n_positive": positives.patient.nunique(),
        "promised_sensitivity": compute_lower_bound(*counts),
    }


def fit_tumor_rules(tumor_counts: pd.DataFrame) -> pd.DataFrame:
    """Return, for each method, the minimum count and fraction of tumor tiles that a call requires.

    `tumor_counts` is `Scores.tumor_counts`. The fraction is the one that best separates its tumor slides
    from its normal slides, or 0 without normal slides.
    """
    records = []
    for method, rows in tumor_counts.groupby("method", sort=False):
        if rows.target.iloc[0] == TUMOR_TARGET:  # a slide without tumor is a negative, not a no-call
            records.append((method, 0, 0.0))
            continue
        is_tumor_slide = rows["class"] != NORMAL
        low_count = rows.n_tumor_tiles[is_tumor_slide].quantile(MIN_TUMOR_TILES_QUANTILE, "lower")
        min_count = int(np.clip(low_count, *MIN_TUMOR_TILES_RANGE))
        if is_tumor_slide.all():
            min_fraction = 0.0
        else:
            min_fraction = find_youden_threshold(is_tumor_slide, rows.n_tumor_tiles / rows.n_tiles)
        records.append((method, min_count, min_fraction))
    return pd.DataFrame(records, columns=["method", *TUMOR_RULE_COLUMNS])


def has_insufficient_tumor(counts: Any, rule: Any) -> Any:
    """Return whether `n_tumor_tiles` is below `min_tumor_tiles`, or its fraction below `min_tumor_share`.

    `counts` has `n_tumor_tiles` and `n_tiles`, and `rule` the two minimums. Both are mappings or DataFrames.
    """
    tumor_fraction = counts["n_tumor_tiles"] / counts["n_tiles"]
    return (counts["n_tumor_tiles"] < rule["min_tumor_tiles"]) | (tumor_fraction < rule["min_tumor_share"])


def apply_thresholds(scores: pd.DataFrame, thresholds: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return `scores` with `thresholds`, `probability`, `call`, `predicted_class` and `ruled_out`.

    `classes` are the target's, the positive one first. A bag with insufficient tumor or out-of-distribution
    tissue is a no-call, with an empty `call` and `predicted_class`. For survival, `call` is the risk group,
    which every patient has.
    """
    table = scores.merge(thresholds, how="left", on=["method", "class"], validate="many_to_one")
    table["no_call"] |= has_insufficient_tumor(table, table) | table.unfamiliar
    table["probability"] = expit(table.slope * table.score + table.intercept)
    if get_target_kind(table) != CLASSES_KIND:
        call = (table.score >= table.threshold).astype(int).where(table.threshold.notna())
        return table.assign(call=call, predicted_class="", ruled_out=np.nan)

    table = _predict_multiclass(table) if len(classes) > 2 else _predict_binary(table, classes)
    is_positive = table.predicted_class == table["class"]
    is_ruled_out = (table.score < table.rule_out_threshold) & ~table.no_call & ~is_positive
    return table.assign(
        probability=table.probability.round(6 if len(classes) == 2 else 10),
        predicted_class=table.predicted_class.mask(table.no_call, ""),
        call=is_positive.astype(int).mask(table.no_call),
        ruled_out=is_ruled_out.astype(int).where(table.rule_out_threshold.notna()),
    )


def _predict_binary(table: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return `table` with `predicted_class`: positive at or above the threshold, or with a `tumor_focus`."""
    is_positive = (table.score >= table.threshold) | table.get("tumor_focus", False)
    return table.assign(predicted_class=np.where(is_positive, *classes))


def _predict_multiclass(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each bag's probabilities normalized to sum to 1, and its most probable class."""
    key_columns = list(table.columns.intersection(["cohort", *BAG_KEY]))
    bag_indices = table.groupby(key_columns, dropna=False).ngroup()
    weights = compute_class_weights(table)
    argmax_rows = weights.groupby(bag_indices).transform("idxmax")
    return table.assign(
        probability=weights / weights.groupby(bag_indices).transform("sum"),
        predicted_class=table["class"][argmax_rows].to_numpy(),
        threshold=np.nan,
    )


def compute_class_weights(table: pd.DataFrame) -> pd.Series:
    """Return each row's calibrated one-versus-rest probability, or its score where `slope` is NaN.

    Models of format 1 store no calibration. Every weight is positive, so a bag's weights can be normalized.
    """
    return expit(table.slope * table.score + table.intercept).fillna(table.score) + np.finfo(float).tiny


def is_multiclass(rows: pd.DataFrame) -> bool:
    """Return whether `rows` from `apply_thresholds` predict the most probable class, with no threshold."""
    return get_target_kind(rows) == CLASSES_KIND and bool(rows.threshold.isna().all())


def compute_rates(rows: pd.DataFrame) -> dict[str, float]:
    """Return `compute_classification_rates`, with intervals, of one method's `rows` for one class."""
    inflation = get_variance_inflation(rows)
    return compute_classification_rates(
        rows.label, rows.call, with_intervals=True, patient=rows.patient, variance_inflation=inflation
    )


def compute_balanced_accuracy(rows: pd.DataFrame) -> float:
    """Return the mean recall of the classes that occur in one method's `rows`. A no-call is an error."""
    if rows["class"].nunique() == 1:
        return float((rows.call == rows.label).groupby(rows.label).mean().mean())
    true_rows = rows[rows.label == 1]
    return float((true_rows.call == 1).groupby(true_rows["class"]).mean().mean())


def summarize_calls(rows: pd.DataFrame, target_sensitivity: float) -> dict[str, float]:
    """Return the rates and calibration of one method's `rows` for one class, as columns of metrics.csv.

    `target_sensitivity` applies only to the `_in_sample` columns, whose threshold is fitted on `rows`.
    """
    inflation = get_variance_inflation(rows)
    rule_out_rates = compute_rule_out_rates(rows.label, rows.ruled_out, rows.patient, inflation)
    if rows.ruled_out.isna().any():  # the model has no rule-out threshold
        rule_out_rates = dict.fromkeys(rule_out_rates, np.nan)
    no_call_labels = rows.label[rows.call.isna()]
    summary = {
        "brier": ((rows.probability - rows.label) ** 2).mean(),
        **rule_out_rates,
        **compute_calibration(rows.label, rows.probability, inflation),
        **compute_rates(rows),
        **count_confusion(rows.label, rows.call),
        "n_no_call_positive": (no_call_labels == 1).sum(),
        "n_no_call_negative": (no_call_labels == 0).sum(),
        **_compute_in_sample_rates(rows, target_sensitivity),
    }
    if is_multiclass(rows):
        summary["threshold"] = np.nan
        summary |= _count_predicted_classes(rows)
    return summary


def _compute_in_sample_rates(rows: pd.DataFrame, target_sensitivity: float) -> dict[str, float]:
    """Return the paper's threshold, which is fitted on `rows` themselves, and the rates at it."""
    threshold = find_nearest_sensitivity_threshold(rows.label, rows.score, target_sensitivity)
    call = (rows.score >= threshold).astype(float).mask(rows.call.isna())
    values = {"threshold": threshold} | compute_classification_rates(rows.label, call)
    return {f"{name}_in_sample": np.nan if np.isnan(threshold) else value for name, value in values.items()}


def _count_predicted_classes(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the confusion matrix's row for the class of `rows`. `true_class` is never a display name."""
    predicted = rows.predicted_class[rows.label == 1]
    class_names = sorted({*rows["class"], *rows.predicted_class} - {""})
    counts = {PREDICTED_CLASS_PREFIX + name: (predicted == name).sum() for name in class_names}
    return {"true_class": rows["class"].iloc[0]} | counts


def get_confusion_matrix(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return the counts of true class × predicted class, with a last column of no-calls.

    `metrics` holds the rows of metrics.csv for one analysis and method: one row for two classes, and
    otherwise a row for each class.
    """
    if len(metrics) == 1:
        class_names = ["positive", "negative"]
        columns = ["tp", "fn", "n_no_call_positive", "fp", "tn", "n_no_call_negative"]
    else:
        class_names = list(metrics["class"])
        columns = [*(PREDICTED_CLASS_PREFIX + metrics.true_class), "n_no_call_positive"]
    counts = metrics.reindex(columns=columns).fillna(0).to_numpy(int).reshape(len(class_names), -1)
    return pd.DataFrame(counts, index=class_names, columns=[*class_names, "no call"])

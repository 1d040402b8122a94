"""Refitting a saved model's thresholds and probabilities on another cohort. Its network does not change."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from histoslam.cohort.folds import assign_folds
from histoslam.cohort.training_manifest import TRAINING_RECORD_NAME, write_training_record
from histoslam.config.backup import move_to_backup
from histoslam.config.loader import StudyFile
from histoslam.constants import TUMOR_TARGET
from histoslam.evaluation.audit import audit_rule_out_bound, audit_threshold_transfer, make_finding_rows
from histoslam.evaluation.confounders import AUDIT_FOLD_COUNT, get_audit_folds
from histoslam.evaluation.scoring import Scores
from histoslam.evaluation.tables import ANALYSIS_COLUMNS
from histoslam.exceptions import InputError
from histoslam.inference.model import SavedModel
from histoslam.metrics.calls import TUMOR_RULE_COLUMNS, apply_thresholds, fit_call_thresholds
from histoslam.metrics.classification import compute_min_case_count
from histoslam.metrics.concordance import Concordance
from histoslam.metrics.variance import Z_95
from histoslam.mil.classifier import (
    METADATA_FILE_NAME,
    MODEL_FILE_NAMES,
    Classifier,
    build_classifier_metadata,
    save_classifier,
)
from histoslam.mil.ood import OodDetector
from histoslam.pipeline.manifest import Stage
from histoslam.pipeline.models import build_threshold_metadata
from histoslam.pipeline.results import add_results
from histoslam.utils.io import hash_values, read_json
from histoslam.wsi.filenames import parse_barcode

RECALIBRATED_EVALUATION = "recalibrated"  # a value of the `evaluation` column
MIN_PATIENTS_PER_CLASS = 10
MODEL_DIRECTORY_NAME = "model"


def add_recalibration(stage: Stage, model: SavedModel, scores: Scores, slides: pd.DataFrame) -> None:
    """Add cross-validated results of recalibrating `model` to `stage`, and save the recalibrated model.

    Each patient is called with thresholds from the other folds. The saved model's are fitted on all patients.
    `scores` has the ids of `make_unique_patient_ids`, and `slides` the original ids, for the training record.
    Raise `InputError` if there are too few patients, or if the model ranks them no better than chance.
    """
    bags, settings = scores.bags, stage.study.settings
    require_enough_cases(stage.study, bags.slides, bags.classes)
    table = scores.table.drop(columns=model.thresholds.columns.difference(["method", "class"]))
    is_no_call = (table.n_tumor_tiles == 0) & (bags.target != TUMOR_TARGET)
    table = table.assign(no_call=is_no_call, evaluation=RECALIBRATED_EVALUATION)
    target_sensitivities = settings.evaluation.get_target_sensitivities(bags.target)
    thresholds, ood_detector = _fit_calibration(model, table, target_sensitivities)
    if (thresholds.slope <= 0).all():
        raise InputError(
            f"{stage.study.file}: the model ranks these patients no better than chance, which no threshold "
            "can correct. Check the labels, and see its results without --recalibrate."
        )

    folds = _assign_folds(table, settings.seed)
    fold_tables = []
    for fold, rows in table.groupby(folds):
        fold_thresholds, fold_detector = _fit_calibration(model, table[folds != fold], target_sensitivities)
        is_ood = fold_detector.is_out_of_distribution(rows.distance) if fold_detector else False
        held_out_rows = rows.assign(fold=fold, unfamiliar=is_ood)
        fold_tables.append(apply_thresholds(held_out_rows, fold_thresholds, bags.classes))
    table = pd.concat(fold_tables, ignore_index=True)

    add_results(stage, replace(scores, table=table, thresholds=thresholds))
    stage.table("thresholds", thresholds)
    stage.table("findings", _audit_thresholds(table, thresholds, target_sensitivities[0]))
    classifier = replace(model.classifier, familiarity=ood_detector)
    _save_model(stage, model, classifier, thresholds, scores, slides)


def require_enough_cases(study: StudyFile, slides: pd.DataFrame, classes: tuple[str, ...]) -> None:
    """Raise `InputError` unless `slides` has `MIN_PATIENTS_PER_CLASS` patients of each of `classes`."""
    patients_by_class = make_unique_patient_ids(slides).groupby(slides["class"])
    patient_counts = patients_by_class.nunique().reindex(classes, fill_value=0)
    if patient_counts.min() >= MIN_PATIENTS_PER_CLASS:
        return
    requirement = f"at least {MIN_PATIENTS_PER_CLASS} patients of each class"
    sensitivity = study.settings.evaluation.rule_out_sensitivity
    if sensitivity < 1:
        requirement += (
            f", and {compute_min_case_count(sensitivity):.0f} positive ones for a lower confidence bound of "
            f"{sensitivity:.0%} on the rule-out sensitivity"
        )
    counts_text = ", ".join(f"{count} {name}" for name, count in patient_counts.items())
    raise InputError(f"{study.file}: recalibration needs {requirement}. There are {counts_text}.")


def make_unique_patient_ids(slides: pd.DataFrame) -> pd.Series:
    """Return `slides.patient`, as `cohort/patient` where cohorts share an id. A TCGA id is one patient."""
    is_shared = slides.groupby("patient").cohort.transform("nunique") > 1
    is_local = slides.patient.map(parse_barcode).isna()
    return slides.patient.mask(is_shared & is_local, slides.cohort + "/" + slides.patient)


def list_model_files(output_directory: Path) -> list[Path]:
    """Return the paths of the recalibrated model's files and of its training record."""
    return [
        output_directory / TRAINING_RECORD_NAME,
        *(output_directory / MODEL_DIRECTORY_NAME / name for name in MODEL_FILE_NAMES),
    ]


def _fit_calibration(
    model: SavedModel, rows: pd.DataFrame, target_sensitivities: tuple[float, float]
) -> tuple[pd.DataFrame, OodDetector | None]:
    """Return thresholds that are fitted on the scores in `rows`, and the out-of-distribution detector.

    The detector is refitted to accept these patients only if the model is better than chance on them.
    """
    tumor_rules = model.thresholds[["method", "class", *TUMOR_RULE_COLUMNS]]
    thresholds = fit_call_thresholds(rows, target_sensitivities).merge(tumor_rules)
    is_above_chance = all(
        Concordance.from_rows(class_rows).z > Z_95 for _, class_rows in rows.groupby("class")
    )
    ood_detector = model.classifier.familiarity
    if ood_detector and is_above_chance:
        ood_detector = ood_detector.fit_threshold(rows.distance)
    return thresholds, ood_detector


def _assign_folds(table: pd.DataFrame, seed: int) -> pd.Series:
    """Return each row's fold. Folds are grouped by patient, and stratified by the true class."""
    if table["class"].nunique() == 1:
        return get_audit_folds(table, seed)
    true_class_rows = table[table.label == 1].assign(tissue="tumor")
    folds = assign_folds(true_class_rows, fold_count=AUDIT_FOLD_COUNT, seed=seed)
    return table.patient.map(dict(zip(true_class_rows.patient, folds, strict=True)))


def _audit_thresholds(table: pd.DataFrame, thresholds: pd.DataFrame, sensitivity: float) -> pd.DataFrame:
    """Return findings on whether the calls in `table` reach the target `sensitivity`, and on rule-out."""
    finding_rows = []
    for class_thresholds in thresholds.to_dict("records"):
        rows = table[table["class"] == class_thresholds["class"]]
        findings = [
            audit_threshold_transfer(rows, sensitivity, "Recalibrated on other patients", hint=""),
            audit_rule_out_bound(class_thresholds),
        ]
        finding_rows += make_finding_rows(rows[ANALYSIS_COLUMNS].iloc[0].to_dict(), filter(None, findings))
    return pd.DataFrame(finding_rows)


def _save_model(
    stage: Stage,
    original: SavedModel,
    classifier: Classifier,
    thresholds: pd.DataFrame,
    scores: Scores,
    slides: pd.DataFrame,
) -> None:
    """Write the recalibration of `original` and its training record. A different earlier one is backed up."""
    patient_counts = scores.bags.slides.groupby("class").patient.nunique()
    history_entry = {
        "of": original.digest,
        "cohort": scores.table.cohort.iloc[0],
        "simulated": stage.study.simulated,
        "patients": patient_counts[list(scores.bags.classes)].to_dict(),
    }
    metadata = original.raw_metadata | build_classifier_metadata(classifier)
    metadata |= build_threshold_metadata(thresholds, original.metadata.method)
    metadata |= {
        "tumor_rule": original.raw_metadata.get("tumor_rule"),
        "simulated": original.metadata.simulated or stage.study.simulated,
        "trained_format": original.metadata.trained_format,
        "recalibrated": [*original.raw_metadata.get("recalibrated", []), history_entry],
    }

    paths = stage.study.paths
    model_directory = paths.results / MODEL_DIRECTORY_NAME
    record_path = paths.results / TRAINING_RECORD_NAME
    if hash_values(read_json(model_directory / METADATA_FILE_NAME)) != hash_values(metadata):
        move_to_backup(paths, list_model_files(paths.results), "the earlier recalibrated model")
    model_files = save_classifier(classifier, model_directory, metadata)
    stage.track_files([*model_files, record_path])
    previous_record = original.training_record or {"partial": True}
    write_training_record(record_path, [model_directory], stage.inventory, slides, previous_record)

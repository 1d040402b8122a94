"""Folds by hospital, and the findings of the audit when it cannot test a new hospital."""

import json

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.cohort.covariates import get_hospitals
from histoslam.cohort.training_manifest import read_training_record
from histoslam.evaluation import confounders
from histoslam.wsi import filenames
from support.feature_cohorts import write_feature_cohort
from support.real_data import REAL_DATA, requires_real_data
from support.studies import MSI_TARGET, preprocess_study, train_target, write_study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Four hospitals, and one more that has every normal slide and a few tumor slides."""
    directory = tmp_path_factory.mktemp("normal_slides_of_one_hospital")
    cohort = write_feature_cohort(directory, "a", 90, normal_every=8, tile_count=6)
    slides, clinical = (pd.read_csv(directory / f"a_{name}.csv") for name in ("slides", "clinical"))
    normal_slide_patients = slides.PATIENT[slides.TISSUE == "normal"]
    clinical.loc[clinical.PATIENT.isin(normal_slide_patients), "SITE"] = "Donor site"
    clinical.to_csv(directory / "a_clinical.csv", index=False)
    is_dropped = slides.PATIENT.isin(normal_slide_patients[2:]) & (slides.TISSUE == "tumor")
    for name in slides.FILENAME[is_dropped]:
        (directory / "a" / name).unlink()
    slides[~is_dropped].to_csv(directory / "a_slides.csv", index=False)
    study = preprocess_study(directory, cohort + 'hospital = "SITE"', MSI_TARGET)
    for target in ("msi", "tumor"):
        train_target(study, target)
    return study


def read_findings(study, target):
    return study.finished("train", target).read("findings").set_index("finding")


def test_normal_slides_of_one_hospital_do_not_disable_hospital_folds(study):
    metrics = study.finished("train", "msi").read("metrics").query("evaluation == 'cv_hospital'")
    assert set(metrics.method) == {"sota", "sota_soft", "slam", "slam_soft", "default"}
    assert metrics.auroc.min() > 0.8


def test_slam_equals_sota_in_the_fold_that_holds_every_normal_slide(study):
    rows = study.finished("train", "msi").read("patient_scores").query("evaluation == 'cv_hospital'")
    fold = rows.fold[rows.hospital == "DONOR SITE"].iloc[0]
    scores = rows.pivot(index=["fold", "patient"], columns="method", values="score")
    is_equal = np.isclose(scores.slam_soft, scores.sota_soft)
    assert is_equal[scores.index.get_level_values("fold") == fold].all()
    assert not is_equal.all()


def test_tumor_target_gets_a_warning_when_the_hospital_predicts_the_label(study):
    assert read_findings(study, "tumor").level["hospital"] == "warning"


def test_missing_folds_by_hospital_are_not_tested_with_the_true_reason(study):
    finding = read_findings(study, "tumor").loc["new_hospital"]
    assert finding.level == "not_tested"
    assert "12 of the 12 patients of the class normal come from DONOR SITE" in finding.text


def test_clinical_check_without_covariates_is_not_tested(study):
    assert read_findings(study, "msi").level["clinical"] == "not_tested"


def test_hospital_checks_of_one_hospital_are_not_tested(study):
    bags = study.bags("msi").assign_columns(hospital="A")
    scores = hs.cross_validate([hs.standard_methods(bags)["default"]], bags)
    findings = hs.add_audit(study.stage("train", "msi"), scores).set_index("finding")
    assert set(findings.level[["hospital", "new_hospital"]]) == {"not_tested"}


def make_fold_rows(hospital_sizes, hospital_folds, held_out_signals):
    """Return rows by patient, with a signal of 2, and rows by hospital, with `held_out_signals` by fold."""
    rng, hospital = np.random.default_rng(0), np.repeat(range(len(hospital_sizes)), hospital_sizes)
    index, fold = np.arange(len(hospital)), np.take(hospital_folds, hospital)
    rows = pd.DataFrame({"patient": index, "slide": "", "hospital": hospital, "label": index % 2})
    held_out_score = rng.normal(np.take(held_out_signals, fold) * rows.label)
    return (
        rows.assign(evaluation="cv", fold=index % 3, score=rng.normal(2 * rows.label)),
        rows.assign(evaluation="cv_hospital", fold=fold, score=held_out_score),
    )


def test_one_dominant_hospital_is_not_tested():
    finding = confounders.audit_new_hospitals(*make_fold_rows([160, 10, 5, 5], [0, 1, 2, 2], [0, 2, 2]))
    assert finding.level == "not_tested"
    assert "trained on 20 patients, against 120" in finding.text


def test_auroc_drop_at_hospitals_of_similar_size_is_a_warning():
    assert (
        confounders.audit_new_hospitals(*make_fold_rows([70, 60, 50], [0, 1, 2], [0, 0, 0])).level
        == "warning"
    )


def test_user_folds_grouped_by_hospital_are_not_reported_as_folds_by_patient():
    _, hospital_rows = make_fold_rows([60, 60, 60], [0, 1, 2], [2, 2, 2])
    finding = confounders.audit_new_hospitals(hospital_rows.assign(evaluation="cv"), hospital_rows)
    assert finding.text.startswith("The study's own folds keep hospitals whole")


@pytest.mark.parametrize("setting", ["", 'hospital_pattern = "TCGA-(..)"', 'hospital_pattern = "TCGA-.."'])
def test_site_codes_of_one_institution_are_one_hospital(tmp_path, setting):
    study = write_study(tmp_path, "[cohorts.a]\nsimulated = {}", setting)
    patients = [f"TCGA-{code}-0001" for code in ("AA", "AG", "CG", "A6", "AF", "CM", "DC")]
    names = get_hospitals(
        study.stage("overview").inventory, pd.DataFrame({"cohort": "a", "patient": patients})
    )
    assert names.tolist() == ["INDIVUMED"] * 3 + ["CHRISTIANA CARE"] * 2 + ["MSKCC"] * 2


def test_hospital_that_is_not_the_patients_site_code_keeps_its_name():
    assert filenames.resolve_hospital("TCGA-AA-0001", "AG") == "AG"


def test_site_codes_in_an_older_training_record_become_institutions(study, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.json").write_bytes(
        (study.paths.get_model_directory("msi") / "model.json").read_bytes()
    )
    slides = [{"patient": "TCGA-AA-0001", "slide": "s", "scan": ""}]
    record = read_training_record(study.paths.get_model_directory("msi")) | {
        "slides": slides,
        "hospitals": ["AA", "LEEDS"],
    }
    (tmp_path / "training.json").write_text(json.dumps(record))
    assert read_training_record(tmp_path / "model")["hospitals"] == ["INDIVUMED", "LEEDS"]


@requires_real_data
def test_codes_that_the_nci_lists_under_one_name_share_an_institution():
    sites = pd.read_csv(
        REAL_DATA / "tcga-crc/tcga-institution-sites.csv", sep=";", dtype=str, na_filter=False
    )
    institutions = sites["TSS Code"].map(lambda code: filenames.resolve_hospital(f"TCGA-{code}-0001", code))
    assert institutions.groupby(sites["Source Site"]).nunique().max() == 1

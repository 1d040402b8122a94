"""The report's conclusions and methods text, rendered from fixed records."""

from types import SimpleNamespace

import pandas as pd
import pytest

import histoslam as hs
from histoslam.report.environment import create_environment
from histoslam.report.records import TargetRecords, get_conclusion, load_synthesis_records
from support.studies import MSI_TARGET, write_study

ENVIRONMENT = create_environment()


def render_conclusion(directory, intervals, findings):
    """Return the conclusion's text for `intervals` (low, high by evaluation) and `findings` (name, level)."""
    rows = pd.DataFrame(list(intervals.values()), columns=["auroc_low", "auroc_high"])
    rows = rows.assign(
        auroc=rows.mean(axis=1), evaluation=list(intervals), cohort="lab", method="default", p=None
    )
    tables = {"metrics": rows, "patient_scores": rows, "comparisons": rows}
    tables["findings"] = pd.DataFrame(findings, columns=["finding", "level"]).assign(cohort="lab")
    stage = SimpleNamespace(
        study=write_study(directory, '[cohorts.lab]\nslides = "slides"', MSI_TARGET),
        target="msi",
        manifest={"tables": list(tables), "methods": [], "main": "default"},
        read=tables.get,
    )
    conclusion = get_conclusion(TargetRecords([stage]))
    return ENVIRONMENT.get_template("summary.html").module.format_conclusion(conclusion)


@pytest.mark.parametrize(
    ("intervals", "findings", "expected"),
    [
        ({"cv": (0.95, 1)}, [], "Works very well"),
        ({"cv": (0.82, 1)}, [], "Works well"),
        ({"cv": (0.65, 0.99)}, [], "Better than guessing; how well is uncertain"),
        ({"cv": (0.55, 0.65)}, [], "Works only weakly"),
        ({"cv": (0.49, 0.99)}, [], "Not shown to be better than guessing"),
        ({"cv": (0.95, 1)}, [("hospital", "warning")], "The hospital may explain the result"),
        ({"cv": (0.95, 1), "cv_hospital": (0.3, 0.7)}, [], "Not shown to hold at unseen hospitals"),
        ({"cv": (0.95, 1), "cv_hospital": (0.3, 0.7)}, [("new_hospital", "not_tested")], "Works very well"),
    ],
)
def test_conclusion_follows_intervals_and_audit(tmp_path, intervals, findings, expected):
    assert render_conclusion(tmp_path, intervals, findings) == expected


def render_methods(directory, settings_text, **records):
    """Return the macros of methods.html for a study with `settings_text` and no trained target."""
    (directory / "study.toml").write_text(settings_text + MSI_TARGET)
    context = {"study": hs.open_study(directory), "targets": [], "syntheses": [], "feature_kinds": {}}
    return ENVIRONMENT.get_template("methods.html").make_module(context | records)


def test_methods_say_that_masks_selected_the_synthesis_tiles(tmp_path):
    settings_text = "[cohorts.lab]\nsimulated = { patients = 9 }\n"
    settings = render_methods(tmp_path, settings_text).settings
    patients = pd.DataFrame({"patient": ["a", "b"], "part": ["training", "held out"], "fold": 1})
    stage = SimpleNamespace(
        name="generators",
        target="msi",
        study=SimpleNamespace(settings=settings),
        slides=patients[["patient"]].assign(cohort="lab"),
        read={"patients": patients}.get,
    )
    syntheses = load_synthesis_records([stage, SimpleNamespace(name="classifiers", target="msi")])
    text = render_methods(tmp_path, settings_text, syntheses=syntheses).describe_synthesis()
    assert "slides of lab, the simulation's tumor masks selected the tiles" in text


@pytest.mark.parametrize(
    ("cohort_settings", "expected"),
    [
        ('slides = "a"\noutlines = "b"', "In lab, tumor slides were tiled only inside outlines."),
        ('slides = "a"\n[tiling]\nnormalize = false', "They were not normalized."),
        ('tiles = "a"\nnormalized = true', "The tiles of lab were taken as given."),
    ],
)
def test_image_methods_follow_the_cohort(tmp_path, cohort_settings, expected):
    assert expected in render_methods(tmp_path, f"[cohorts.lab]\n{cohort_settings}\n").describe_images()

"""Assigning patients to folds."""

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from histoslam.cohort.folds import assign_folds

PATIENTS = st.lists(st.tuples(st.sampled_from(["a", "b", "c", ""]), st.booleans()), min_size=6, max_size=60)


def make_slides(patients):
    """Each of `patients` is a label and whether it has a normal slide. An unlabeled one has only that."""
    rows = []
    for index, (label, has_normal_slide) in enumerate(patients):
        if label:
            rows += [(f"p{index}", "tumor", label)] * (index % 2 + 1)
        if has_normal_slide or not label:
            rows.append((f"p{index}", "normal", "normal tissue"))
    return pd.DataFrame(rows, columns=["patient", "tissue", "class"])


SLIDES = make_slides([("ab"[index % 2], index % 3 == 0) for index in range(30)])


@given(PATIENTS, st.integers(3, 5), st.integers(0, 9))
def test_folds_are_grouped_by_patient_and_stratified_by_class(patients, fold_count, seed):
    slides = make_slides(patients)
    slides["fold"] = assign_folds(slides, fold_count=fold_count, seed=seed)
    assert slides.groupby("patient").fold.nunique().max() == 1
    counts = slides.groupby(["class", "fold"]).patient.nunique().unstack()
    counts = counts.reindex(columns=range(1, fold_count + 1)).fillna(0)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1


def test_folds_do_not_depend_on_row_order():
    expected = assign_folds(SLIDES, fold_count=3, seed=0)
    assert assign_folds(SLIDES[::-1], fold_count=3, seed=0).sort_index().equals(expected)


def test_folds_depend_on_the_seed():
    assert not assign_folds(SLIDES, fold_count=3, seed=1).equals(assign_folds(SLIDES, fold_count=3, seed=0))

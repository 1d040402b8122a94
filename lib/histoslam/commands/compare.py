"""`histoslam compare`: the main methods of several studies, on the patients that they share."""

import os
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import pandas as pd

from histoslam.config.backup import INPUTS_KEY, back_up_other_run
from histoslam.evaluation.tables import ANALYSIS_COLUMNS
from histoslam.exceptions import InputError, format_list
from histoslam.metrics.concordance import Concordance
from histoslam.metrics.variance import EXTERNAL_VALIDATION
from histoslam.pipeline.manifest import Stage, list_current_result_stages
from histoslam.pipeline.stages import COMPARISON_STAGE
from histoslam.plotting.forest import plot_forest
from histoslam.plotting.style import format_analysis_title
from histoslam.study import Study, open_study
from histoslam.utils.io import hash_values
from histoslam.utils.text import normalize_id

ESTIMATE_PANEL = "AUROC or C-index"
DIFFERENCE_PANEL = "Difference, on the same patients"
FOREST_COLUMNS = ["analysis", "panel", "study", "estimate", "estimate_low", "estimate_high"]
LABEL_COLUMNS = ["kind", "label", "time"]

Analysis = dict[str, str]  # the values of ANALYSIS_COLUMNS


def compare(studies: Sequence[str | Path]) -> Stage:
    """Test each pair of `studies` on their shared patients, and return the stage with the table `comparison`.

    `studies` are study files or their directories. The stage is saved with the first study's results, and
    an earlier comparison that differs is moved to `results/replaced/`. Raise `InputError` if a study has no
    current results, or if the studies share no patients or disagree on a label.
    """
    opened_studies = [open_study(study) for study in studies]
    study_files = [study.file for study in opened_studies]
    if len(study_files) < 2 or len(set(study_files)) < len(study_files):
        raise InputError(f"{format_list(studies)}: name two or more different studies.")
    study_names = _make_study_names(study_files)
    scores_by_study = dict(zip(study_names, map(_read_main_scores, opened_studies), strict=True))

    test_rows = []
    forest_rows: list[tuple[object, ...]] = []
    for analysis, rows_by_study in _iter_shared_analyses(scores_by_study):
        concordances = {name: Concordance.from_rows(rows) for name, rows in rows_by_study.items()}
        title = format_analysis_title(analysis["cohort"], analysis["evaluation"])
        label = f"{analysis['target']} ({analysis['class']}); {title}"
        for name, concordance in concordances.items():
            forest_rows.append((label, ESTIMATE_PANEL, name, concordance.value, *concordance.interval))
        for baseline, name in combinations(study_names, 2):
            test = concordances[name].compare_with(concordances[baseline])
            pair = {
                "study": name,
                "baseline": baseline,
                "n": len(rows_by_study[name]),
                "statistic": concordances[study_names[0]].name,
                "value": concordances[name].value,
                "baseline_value": concordances[baseline].value,
            }
            test_rows.append(analysis | pair | test)
            difference = test["difference"], test["difference_low"], test["difference_high"]
            forest_rows.append((label, DIFFERENCE_PANEL, f"{name} − {baseline}", *difference))
    if not test_rows:
        raise InputError(f"{format_list(study_files)}: these studies have no target with shared patients.")
    forest_table = pd.DataFrame(forest_rows, columns=FOREST_COLUMNS)
    return _save_comparison(opened_studies[0], pd.DataFrame(test_rows), forest_table)


def _make_study_names(study_files: list[Path]) -> list[str]:
    """Return a name for each study: its path, relative to the studies' common directory."""
    paths = [file.parent if file.name == "study.toml" else file.with_suffix("") for file in study_files]
    common_directory = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common_directory).as_posix() for path in paths]


def _read_main_scores(study: Study) -> pd.DataFrame:
    """Return the current patient scores of each target's main method, with a `bag` id and the study file."""
    stages = list_current_result_stages(study.inventory)
    main_method_by_target = {
        stage.target: stage.manifest["main"] for stage in stages if stage.name == "train"
    }
    tables = [
        stage.read("patient_scores") for stage in stages if "patient_scores" in stage.manifest["tables"]
    ]
    if not tables:
        raise InputError(f"{study.file}: has no results that are up to date. Run `make all` for it first.")
    main_tables = [table[table.method == table.target.map(main_method_by_target)] for table in tables]
    rows = pd.concat(main_tables, ignore_index=True)
    bag_ids = (rows.patient + "/" + rows.slide).map(normalize_id)
    return rows.assign(bag=bag_ids, file=str(study.file))


def _iter_shared_analyses(
    scores_by_study: dict[str, pd.DataFrame],
) -> Iterator[tuple[Analysis, dict[str, pd.DataFrame]]]:
    """Yield each analysis of the first study, with every study's rows for the bags that all of them have."""
    first_scores = next(iter(scores_by_study.values()))
    for values, first_rows in first_scores.groupby(ANALYSIS_COLUMNS, sort=False):
        analysis = dict(zip(ANALYSIS_COLUMNS, values, strict=True))
        rows_by_study = {
            name: _select_analysis(scores, analysis).set_index("bag")
            for name, scores in scores_by_study.items()
        }
        shared_bags = sorted(set.intersection(*(set(rows.index) for rows in rows_by_study.values())))
        if len(shared_bags) < 2:
            continue
        rows_by_study = {name: rows.loc[shared_bags] for name, rows in rows_by_study.items()}
        expected_labels = first_rows.set_index("bag").loc[shared_bags, LABEL_COLUMNS].fillna(0)
        for rows in rows_by_study.values():
            has_other_label = (rows[LABEL_COLUMNS].fillna(0) != expected_labels).any(axis=1)
            if has_other_label.any():
                raise InputError(
                    f"{rows.file.iloc[0]}: its labels of {analysis['target']} differ from those of "
                    f"{first_rows.file.iloc[0]}, for {format_list(rows.patient[has_other_label])}."
                )
        yield analysis, rows_by_study


def _select_analysis(scores: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    """Return the rows of `scores` that correspond to another study's `analysis`, without ambiguous bags.

    Studies may name their positive class and their cohorts differently, so those are not required to match.
    """
    is_same_target = scores.target.str.casefold() == analysis["target"].casefold()
    rows = scores[is_same_target & (scores.evaluation == analysis["evaluation"])]
    if rows["class"].nunique() > 1:
        rows = rows[rows["class"].map(normalize_id) == normalize_id(analysis["class"])]
    if analysis["evaluation"] == EXTERNAL_VALIDATION and analysis["cohort"] in set(rows.cohort):
        rows = rows[rows.cohort == analysis["cohort"]]
    return rows.drop_duplicates("bag", keep=False)


def _save_comparison(study: Study, tests: pd.DataFrame, forest_table: pd.DataFrame) -> Stage:
    """Save `tests` and a forest plot with the results of `study`, and return the stage."""
    stage = Stage(study.inventory, "comparison", spec=COMPARISON_STAGE)
    stage.table("comparison", tests)
    figure = plot_forest(
        forest_table,
        "Studies compared",
        row="analysis",
        panel="panel",
        color="study",
        value="estimate",
        chance={DIFFERENCE_PANEL: 0},
    )
    stage.figure("comparison", figure, forest_table)
    inputs_key = hash_values(stage.tables["comparison"], forest_table)
    stage.metadata[INPUTS_KEY] = inputs_key
    back_up_other_run(stage.study.paths, stage.manifest_path, inputs_key, "the earlier comparison")
    stage.save()
    return stage

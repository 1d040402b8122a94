"""What a run recorded about each target, in the form that the report's templates read."""

import re
from dataclasses import dataclass
from math import nan
from typing import Any, NamedTuple

import pandas as pd

from histoslam.cohort.covariates import get_covariates
from histoslam.cohort.inventory import Inventory
from histoslam.cohort.reasons import drop_details
from histoslam.cohort.targets import has_fold_column, make_bag_table
from histoslam.constants import CLASSES_KIND, NORMAL, TUMOR_TARGET
from histoslam.metrics.calls import get_confusion_matrix
from histoslam.metrics.variance import EXTERNAL_VALIDATION, HOSPITAL_CV, get_comparison_groups
from histoslam.pipeline.manifest import Stage, Tables, concatenate_stage_tables
from histoslam.pipeline.stages import RESULT_STAGE_NAMES
from histoslam.plotting.style import format_analysis_title
from histoslam.synthesis.experiment import HELD_OUT_PART, TRAINING_PART
from histoslam.utils.io import cached_attribute
from histoslam.utils.text import normalize_id

Row = dict[str, Any]
TABLE_NAMES = ("metrics", "comparisons", "findings", "patient_scores", "thresholds", "folds", "subgroups")
CHANCE_LEVEL = 0.5  # of the AUROC and the C-index
# The lower confidence bound that each grade requires, from the best grade down.
MIN_LOWER_BOUNDS = {"very_good": 0.9, "good": 0.8, "moderate": 0.7}


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


def get_estimate(row: Row, column: str) -> Estimate:
    """Return `column` of `row` with its interval. A column that `row` lacks is NaN."""
    return Estimate(row.get(column, nan), row.get(f"{column}_low", nan), row.get(f"{column}_high", nan))


@dataclass(frozen=True, eq=False)
class Analysis:
    """The main method's results for one target, cohort and evaluation."""

    cohort: str
    evaluation: str
    metrics: Row  # of the first class; the columns that cover all classes are the same in each row
    class_metrics: pd.DataFrame  # the rows of metrics.csv, one for each scored class
    discrimination: Estimate  # the AUROC, the macro AUROC or the C-index
    scores: pd.DataFrame
    comparisons: dict[str, Row]  # by method; empty for three or more classes, which are compared by class
    is_tested: bool  # false for folds by hospital that the audit could not evaluate

    @property
    def title(self) -> str:
        """The cohort and the evaluation, as figures name them."""
        return format_analysis_title(self.cohort, self.evaluation)

    @property
    def patient_count(self) -> int:
        """The number of patients who have a score."""
        return self.scores.patient.nunique()

    @property
    def hospital_count(self) -> int:
        """The number of hospitals of those patients."""
        return self.scores.hospital.nunique()

    @property
    def is_within_folds(self) -> bool:
        """Whether only patients of the same fold were compared."""
        return get_comparison_groups(self.scores) is not None

    @property
    def confusion_matrix(self) -> pd.DataFrame:
        """The counts of true class × predicted class. The last column counts the no-calls."""
        return get_confusion_matrix(self.class_metrics)


class TargetRecords:
    """The tables and the manifest of one target's `train` stage, and of its `external` stage if any."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self.study = stages[0].study
        self.key = stages[0].target
        self.name = self.study.name_of(self.key)
        self.kind = self.study.get_target_kind(self.key)
        self.classes = self.study.get_classes(self.key)
        self.is_multiclass = len(self.classes) > 2
        self.is_binary = self.kind == CLASSES_KIND and not self.is_multiclass
        self.unit = "slides" if self.key == TUMOR_TARGET else "patients"
        self.tables: Tables = concatenate_stage_tables(stages, TABLE_NAMES)
        self.methods: dict[str, Row] = {row["name"]: row for row in stages[0].manifest["methods"]}
        self.main_method: str = stages[0].manifest["main"]

    def select_main_method(self, table_name: str) -> pd.DataFrame:
        """Return the main method's rows of the table `table_name`."""
        table = self.tables[table_name]
        return table[table.method == self.main_method]

    @property
    def statistic(self) -> str:
        """The column of `metrics.csv` that measures discrimination."""
        if self.is_multiclass:
            return "macro_auroc"
        return "auroc" if self.is_binary else "c_index"

    @cached_attribute
    def findings(self) -> list[Row]:
        """The rows of `findings.csv`; none if no audit was saved."""
        return self.tables.get("findings", pd.DataFrame()).to_dict("records")

    def select_findings(self, finding: str, level: str) -> list[Row]:
        """Return the rows of `findings.csv` with this `finding` and `level`."""
        return [row for row in self.findings if (row["finding"], row["level"]) == (finding, level)]

    @cached_attribute
    def analyses(self) -> list[Analysis]:
        """The results for each cohort and evaluation. Cross-validation by patient comes first."""
        groups = self.select_main_method("metrics").groupby(["cohort", "evaluation"], sort=False)
        return [self._build_analysis(rows) for _, rows in groups]

    def _build_analysis(self, class_metrics: pd.DataFrame) -> Analysis:
        metrics = class_metrics.to_dict("records")[0]

        def select_analysis(table: pd.DataFrame) -> pd.DataFrame:
            return table[(table.cohort == metrics["cohort"]) & (table.evaluation == metrics["evaluation"])]

        tests = select_analysis(self.tables["comparisons"]).dropna(subset="p").to_dict("records")
        is_by_hospital = metrics["evaluation"] == HOSPITAL_CV
        return Analysis(
            cohort=metrics["cohort"],
            evaluation=metrics["evaluation"],
            metrics=metrics,
            class_metrics=class_metrics,
            discrimination=get_estimate(metrics, self.statistic),
            scores=select_analysis(self.select_main_method("patient_scores")),
            comparisons={} if self.is_multiclass else {row["method"]: row for row in tests},
            is_tested=not (is_by_hospital and self.select_findings("new_hospital", "not_tested")),
        )

    @property
    def training(self) -> Analysis:
        """The cross-validation by patient."""
        return self.analyses[0]

    @property
    def by_hospital(self) -> Analysis | None:
        """The cross-validation by hospital, if it was run."""
        return next((analysis for analysis in self.analyses if analysis.evaluation == HOSPITAL_CV), None)

    @property
    def external(self) -> list[Analysis]:
        """The validation on each external cohort."""
        return [analysis for analysis in self.analyses if analysis.evaluation == EXTERNAL_VALIDATION]

    @property
    def losses_to_baseline(self) -> list[Row]:
        """The comparisons whose whole interval puts the main method below its baseline."""
        tests = self.select_main_method("comparisons")
        return tests[tests.difference_high < 0].to_dict("records")

    @property
    def thresholds(self) -> Row:
        """The saved model's thresholds and no-call rule, for the first class."""
        return self.select_main_method("thresholds").to_dict("records")[0]

    @property
    def encoder(self) -> str:
        """The encoder's recorded name; empty if feature files name none."""
        name = self.training.metrics["encoder"]
        return "" if pd.isna(name) else str(name)

    @property
    def normal_slide_count(self) -> int:
        """The number of normal slides that a method was trained on as an additional class."""
        is_used = any(method["normal_class"] for method in self.methods.values())
        return int((self.tables["folds"]["class"] == NORMAL).sum()) if is_used else 0

    @property
    def fold_count(self) -> int:
        """The number of folds of the cross-validation by patient."""
        return self.tables["folds"].fold.nunique()

    @cached_attribute
    def fold_source(self) -> str:
        """`table` or `seed`; or `notebook`, if the recorded folds are not those that the settings give."""
        stage = self.stages[0]
        slides = make_bag_table(stage.inventory, stage.slides, self.key, "train")
        folds = self.tables["folds"]
        expected = set(zip(slides.patient, slides.fold, strict=True))
        recorded = set(zip(folds.patient, folds.fold, strict=True))
        if not recorded <= expected:
            return "notebook"
        return "table" if has_fold_column(stage.study) else "seed"

    @property
    def subgroupings(self) -> dict[str, list[str]]:
        """By cohort, the variables within whose levels the main method was scored again."""
        table = self.tables.get("subgroups", pd.DataFrame(columns=["cohort", "by"]))
        return {
            str(cohort): list(rows["by"].unique()) for cohort, rows in table.groupby("cohort", sort=False)
        }


def load_target_records(stages: list[Stage]) -> list[TargetRecords]:
    """Return the records of each target that has a `train` stage among `stages`."""
    keys = [stage.target for stage in stages if stage.name == "train"]
    return [
        TargetRecords([stage for stage in stages if stage.target == key and stage.name in RESULT_STAGE_NAMES])
        for key in keys
    ]


@dataclass(frozen=True)
class ReviewRecords:
    """The sizes of the experiments that notebook 08 ran for one target."""

    target: str
    repeat_count: int
    run_counts: dict[str, int]  # by control


@dataclass(frozen=True)
class SynthesisRecords:
    """The cohorts and folds that notebooks 04 and 05 used for one target."""

    target: str
    training_cohorts: list[str]
    held_out_cohorts: list[str]
    masked_cohorts: list[str]  # simulated, so that tumor masks selected their tiles
    fold_count: int
    has_classifiers: bool


def load_review_records(stages: list[Stage]) -> list[ReviewRecords]:
    """Return the records of each `review` stage among `stages`."""
    return [
        ReviewRecords(
            target=stage.target,
            repeat_count=stage.read("repeats").query("folds_by == 'patient'")["repeat"].nunique(),
            run_counts=stage.read("control_runs").groupby("control").run.nunique().to_dict(),
        )
        for stage in stages
        if stage.name == "review"
    ]


def load_synthesis_records(stages: list[Stage]) -> list[SynthesisRecords]:
    """Return the records of each `generators` stage among `stages`."""
    classifier_targets = {stage.target for stage in stages if stage.name == "classifiers"}
    return [
        _load_generator_records(stage, has_classifiers=stage.target in classifier_targets)
        for stage in stages
        if stage.name == "generators"
    ]


def _load_generator_records(stage: Stage, *, has_classifiers: bool) -> SynthesisRecords:
    settings = stage.study.settings
    patients = stage.read("patients").merge(stage.slides[["patient", "cohort"]].drop_duplicates("patient"))
    cohorts = [*patients.cohort.unique(), *settings.synthesis.generator_cohorts]
    return SynthesisRecords(
        target=stage.target,
        training_cohorts=list(patients.cohort[patients.part == TRAINING_PART].unique()),
        held_out_cohorts=list(patients.cohort[patients.part == HELD_OUT_PART].unique()),
        masked_cohorts=[name for name in cohorts if settings.cohorts[name].simulated],
        fold_count=patients.fold.nunique(),
        has_classifiers=has_classifiers,
    )


class Conclusion(NamedTuple):
    """The report's one-line assessment of a target."""

    code: str  # summary.html has the text for each code
    analysis: Analysis  # the analysis that determined it


def get_conclusion(target: TargetRecords) -> Conclusion:
    """Return the conclusion that the least favorable analysis supports. A hospital shortcut gets no grade."""
    analyses = [
        analysis
        for analysis in target.analyses
        if analysis.is_tested and pd.notna(analysis.discrimination.value)
    ]
    # Written with `not`, so that a bound of NaN is inconclusive too.
    inconclusive = [analysis for analysis in analyses if not analysis.discrimination.low > CHANCE_LEVEL]
    if len(inconclusive) == len(analyses):
        return Conclusion("chance", target.training)
    if shortcuts := target.select_findings("hospital", "warning"):
        confounded = next(
            analysis for analysis in target.analyses if analysis.cohort == shortcuts[0]["cohort"]
        )
        return Conclusion("confounded", confounded)
    if inconclusive:
        return Conclusion("not_replicated", inconclusive[0])
    lowest = min(analyses, key=lambda analysis: analysis.discrimination.low)
    for code, min_lower_bound in MIN_LOWER_BOUNDS.items():
        if lowest.discrimination.low >= min_lower_bound:
            return Conclusion(code, lowest)
    weakest = min(analyses, key=lambda analysis: analysis.discrimination.high)
    if weakest.discrimination.high < MIN_LOWER_BOUNDS["moderate"]:
        return Conclusion("weak", weakest)
    return Conclusion("above_chance", lowest)


@dataclass(frozen=True, eq=False)
class Scope:
    """What a report may show: only `targets` and, if `anonymous`, nothing that identifies a patient."""

    inventory: Inventory
    targets: list[str]
    anonymous: bool

    @property
    def omitted_targets(self) -> list[str]:
        """The study's targets that the report does not cover."""
        return [target for target in self.inventory.targets if target not in self.targets]

    def filter_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a table of results or `left_out` without the omitted targets' rows or the encoder's path."""
        if "target" in table:
            table = table[~table.target.isin(self.omitted_targets)]
        return table.assign(encoder=table.encoder.map(strip_encoder_path)) if "encoder" in table else table

    def filter_cohort_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return Table 1 without the omitted targets' rows; if anonymous, without identifying covariates."""
        study = self.inventory.study
        covariates = {name for cohort in study.settings.cohorts.values() for name in cohort.covariates}
        omitted = set(map(study.name_of, self.omitted_targets)) - covariates
        if self.anonymous:
            omitted |= self._find_identifying_covariates()
        return table[~table.Feature.isin(omitted)]

    def _find_identifying_covariates(self) -> set[str]:
        """Return the covariates of which most values contain the patient's id, as a sample id does."""
        patients = self.inventory.included_slides.drop_duplicates("patient")
        names = set()
        for name, values in get_covariates(self.inventory, patients).items():
            pairs = zip(patients.patient, values, strict=True)
            has_id = [normalize_id(patient) in normalize_id(value) for patient, value in pairs if value]
            if sum(has_id) > len(has_id) / 2:
                names.add(str(name))
        return names

    def filter_flow(self, flow: pd.DataFrame) -> pd.DataFrame:
        """Return the sample flow without the omitted targets; if anonymous, without the reasons' details."""
        flow = flow[~flow.step.isin(self.omitted_targets)]
        return drop_details(flow) if self.anonymous else flow


def strip_encoder_path(name: str) -> str:
    """Return the encoder's `name`; of `local-dir:<path>`, only the last component."""
    if not name.startswith("local-dir:"):
        return name
    return re.split(r"[/\\:]", name.rstrip("/\\"))[-1]

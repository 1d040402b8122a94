"""The report states only what the run recorded, for the cohort and the targets that it names."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.report.build import write_site
from support.feature_cohorts import write_feature_cohort, write_features
from support.studies import MSI_TARGET, OUTCOME_TARGETS, preprocess_study, train_target, validate_target

VIEWPORT_HEIGHT = 667
EXTERNAL_TARGETS = ("msi",)
TRAINED_TARGETS = ("msi", "os", "grade")


def read_text(markup):
    """Return the visible text of the HTML `markup`, with single spaces."""
    return " ".join(html.unescape(re.sub(r"(?s)<(style|script)>.*?</\1>|<[^>]+>", " ", markup)).split())


def read_table_rows(markup):
    """Return each table row of `markup` as a list of texts."""
    rows = re.findall(r"(?s)<tr.*?(?=<tr|</table>)", markup)
    return [[read_text(value) for value in re.split(r"<t[dh]\b[^>]*>", row)[1:]] for row in rows]


def read_checklist_item(directory, number):
    """Return the answer to TRIPOD+AI's item `number`."""
    return next(
        row[2] for row in read_table_rows((directory / "tripod.html").read_text()) if row[0] == number
    )


def get_stages(study, targets):
    stages = [study.finished("preprocess"), *(study.finished("train", target) for target in targets)]
    stages += [study.finished("external", target) for target in targets if target in EXTERNAL_TARGETS]
    return [*stages, study.finished("figures")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Simulated features. colon003 has no tumor tile, and colon004 has a normal slide but no MSI label."""
    directory = tmp_path_factory.mktemp("reported")
    training = write_feature_cohort(directory, "colon", 36, width=4)
    training += 'fold = "FOLD"\ncovariates = ["AGE"]\ninclude = { AGE = { min = 48 } }\n'
    training += 'exclude = { colon001 = "duplicate of colon002, see /home/someone/notes.txt" }\n'
    external = write_feature_cohort(directory, "rectum", 14, role="external", width=4)
    normal_features = np.random.default_rng(0).normal([8, 0, 0, 0], size=(12, 4))
    write_features(directory / "colon/colon003.tumor.h5", normal_features)
    clinical = pd.read_csv(directory / "colon_clinical.csv", index_col="PATIENT")
    clinical.loc[["colon003", "colon004"], "AGE"] = 60
    clinical.loc["colon004", "MSI"] = ""
    clinical.to_csv(directory / "colon_clinical.csv")
    grade = '[targets.grade]\nname = "Grade <b>"\ncolumn = "SCORE"\ncuts = [46, 54]'
    study = preprocess_study(directory, training, external, MSI_TARGET, OUTCOME_TARGETS, grade)
    for target in TRAINED_TARGETS:
        train_target(study, target)
    validate_target(study, "msi")
    figures, flow = study.stage("figures"), study.sample_flow()
    figures.figure("sample_flow", hs.new_figure(2, 1), flow)
    for target, tables in study.results().items():
        figures.figure(f"{target}_audit", hs.new_figure(2, 1), tables["audit"])
    figures.figure("auroc", hs.new_figure(2, 1), pd.read_csv(study.paths.results / "metrics.csv"))
    figures.save()
    return study


@pytest.fixture(scope="module")
def report(study):
    with pytest.MonkeyPatch.context() as patches:  # no notebook was executed
        patches.setattr("histoslam.report.build.render_notebook_page", lambda *_: ("", ""))
        patches.setattr("histoslam.report.patients.SAMPLED_PATIENT_COUNT", 0)
        return write_site(study.inventory, get_stages(study, TRAINED_TARGETS)).parent


@pytest.fixture(scope="module")
def msi_supplement(study):
    return write_site(study.inventory, get_stages(study, ["msi"]), anonymous=True).parent


@pytest.fixture(scope="module")
def index_markup(report):
    return (report / "index.html").read_text()


def read_main_rows(study, table_name, target):
    table = pd.read_csv(study.paths.results / f"{table_name}.csv")
    return table[(table.target == target) & (table.method == "default")]


def get_results_section(index_markup, target):
    return re.search(rf'(?s)id="results-{target}".*?</section>', index_markup)[0]


def test_each_gain_is_in_the_row_of_its_cohort(study, index_markup):
    rows = read_table_rows(get_results_section(index_markup, "msi"))[1:]
    expected = read_main_rows(study, "comparisons", "msi")
    gains = {row[0].split(",")[0]: float(row[6].split(",")[0].replace("−", "-")) for row in rows}
    assert gains == pytest.approx(dict(zip(expected.cohort, expected.difference, strict=True)), abs=1e-3)


def test_results_table_names_each_baseline(study):
    tables = study.results()["msi"]
    table = hs.results_table(tables["metrics"], tables["comparisons"])
    baselines = table["Gain over the baseline"].str.partition("over ")[2].groupby(table.Method).last()
    assert baselines[["SLAM, votes", "Default"]].tolist() == ["SOTA, votes", "SOTA, soft"]


def test_methods_count_scored_patients_only(study, index_markup):
    count = len(read_main_rows(study, "patient_scores", "msi").query("cohort == 'colon'"))
    assert f"the analysis had {count} patients in colon and 14 patients in rectum" in read_text(index_markup)


@pytest.mark.parametrize(
    "expected", ["the encoder uni2", "2 folds that kept each patient whole, as given in the clinical table"]
)
def test_methods_read_the_records(index_markup, expected):
    assert expected in read_text(index_markup)


def test_checklist_reports_the_inclusion_rule(study, report):
    clinical = pd.read_csv(study.paths.directory / "colon_clinical.csv").query("PATIENT != 'colon001'")
    count = (clinical.AGE < 48).sum()
    assert re.search(
        rf"{count} patients? \(not included, AGE is not at least 48\)", read_checklist_item(report, "6b")
    )


def test_checklist_claims_no_class_weights_for_survival(report):
    assert "For os , this does not apply" in read_checklist_item(report, "13")


def test_findings_keep_their_level(study, index_markup):
    levels = pd.read_csv(study.paths.results / "findings.csv").level
    assert index_markup.count('<li class="not-tested"><b>Not tested.') == (levels == "not_tested").sum() > 0


def test_survival_leads_with_the_hazard_ratio_per_sd(study, index_markup):
    expected = read_main_rows(study, "metrics", "os").hazard_ratio_per_sd.item()
    assert read_table_rows(get_results_section(index_markup, "os"))[1][1].startswith(f"{expected:.2f} (")


def test_multiclass_target_has_one_confusion_matrix(study, index_markup):
    rows = read_main_rows(study, "patient_scores", "grade").query("label == 1")
    classes = list(study.get_classes("grade"))
    expected = pd.crosstab(rows["class"], rows.predicted_class.fillna("none"))
    expected = expected.reindex(index=classes, columns=[*classes, "none"], fill_value=0)
    [matrix] = re.findall(r'(?s)<table class="confusion">.*?</table>', index_markup)
    assert [list(map(int, row[1:])) for row in read_table_rows(matrix)[1:]] == expected.to_numpy().tolist()


def test_multiclass_patients_have_their_predicted_class(study, report):
    rows = read_main_rows(study, "patient_scores", "grade").query("label == 1")
    shown = read_table_rows((report / "patients/grade.html").read_text())[1:]
    expected = sorted(zip(rows.patient, rows.predicted_class.fillna("no call"), strict=True))
    assert sorted((row[0], row[4]) for row in shown) == expected


def test_patient_table_has_each_threshold(study, report):
    rows = read_main_rows(study, "patient_scores", "msi")
    shown = {row[0]: float(row[6]) for row in read_table_rows((report / "patients/msi.html").read_text())[1:]}
    assert shown == pytest.approx(dict(zip(rows.patient, rows.threshold, strict=True)), abs=1e-3)


def test_slide_card_of_a_no_call_shows_no_call(report):
    card = re.search(r"(?s)<h3>colon003</h3>(.*?</p>)", (report / "patients/msi.html").read_text())[1]
    assert re.fullmatch(r"Truth: MS[IS]\. No call: too little tumor\.", read_text(card))


def test_left_out_page_names_the_unlabelled_patient(report):
    assert ["colon", "msi", "colon004", "", "no label"] in read_table_rows(
        (report / "left_out.html").read_text()
    )


def test_target_names_stay_text(report):
    assert [path.name for path in report.rglob("*.html") if "Grade <b>" in path.read_text()] == []


@pytest.mark.parametrize(
    "forbidden", [rb"(colon|rectum)\d\d\d", rb"/home/someone", rb"left_out", rb"Grade|\bgrade|\bos\b"]
)
def test_supplement_has_no_id_path_or_omitted_target(msi_supplement, forbidden):
    files = [path for path in msi_supplement.rglob("[!.]*") if path.suffix in (".html", ".csv")]
    assert [path.name for path in files if re.search(forbidden, path.read_bytes())] == []


def test_supplement_has_only_the_selected_targets_figures(msi_supplement):
    titles = re.findall(r"<b>Figure \d+\. (.*?)\.</b>", (msi_supplement / "index.html").read_text())
    assert titles == ["Patients and slides", "msi. What else could explain it"]


def test_first_screen_has_each_verdict_and_warning_on_a_phone(study, report, browser):
    warnings = pd.read_csv(study.paths.results / "findings.csv").query("level == 'warning'")
    page = browser.new_page(viewport={"width": 375, "height": VIEWPORT_HEIGHT})
    page.goto((report / "index.html").as_uri())
    boxes = [element.bounding_box() for element in page.locator("#summary :is(.verdict, .warning)").all()]
    visible_count = sum(box["y"] + box["height"] <= VIEWPORT_HEIGHT for box in boxes)
    assert visible_count == len(boxes) >= len(TRAINED_TARGETS) + len(warnings.groupby(["target", "finding"]))

"""The report with rendered figures, in real browsers."""

import pandas as pd
import pytest
from playwright.sync_api import expect

from support.executors import run_goal
from support.reports import SUPPLEMENT_FIGURE_TITLES, execute_with_outputs, write_report_study

pytestmark = pytest.mark.renders_figures
VIEWPORT_HEIGHT = 800
READ_FIRST_PIXEL = """image => {
    const context = new OffscreenCanvas(1, 1).getContext('2d');
    context.drawImage(image, 0, 0);
    return [...context.getImageData(0, 0, 1, 1).data];
}"""


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, training_config):
    directory = tmp_path_factory.mktemp("report")
    write_report_study(directory, training_config)
    for goal in ("report", "supplement"):
        run_goal(directory, goal, "msi", executor=execute_with_outputs)
    return directory


@pytest.fixture
def patient_page(study_directory, browser):
    page = browser.new_page()
    page.goto((study_directory / "report/patients/msi.html").as_uri())
    return page


@pytest.mark.parametrize("width", [1280, 375])
def test_every_page_fits_the_viewport_and_requests_only_local_files(study_directory, browser, width):
    page, urls = browser.new_page(viewport={"width": width, "height": VIEWPORT_HEIGHT}), []
    page.on("request", lambda request: urls.append(request.url))
    for path in study_directory.glob("report/**/*.html"):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    assert urls
    assert [url for url in urls if not url.startswith(("file:", "data:"))] == []


@pytest.mark.parametrize("width", [1280, 375])
def test_first_screen_shows_the_target_and_every_warning(study_directory, browser, width):
    warnings = pd.read_csv(study_directory / "results/findings.csv").query("level == 'warning'")
    page = browser.new_page(viewport={"width": width, "height": VIEWPORT_HEIGHT})
    page.goto((study_directory / "report/index.html").as_uri())

    summary = page.locator("#summary")
    for text in ["Mismatch <repair>", *warnings.text]:
        expect(summary).to_contain_text(text)
    bounds = summary.bounding_box()
    assert bounds["y"] + bounds["height"] < VIEWPORT_HEIGHT


def test_results_give_the_cohort_size_and_the_external_auroc(study_directory, browser):
    metrics = pd.read_csv(study_directory / "results/metrics.csv")
    external_auroc = metrics.query("main and evaluation == 'external'").auroc.item()
    page = browser.new_page()
    page.goto((study_directory / "report/index.html").as_uri())

    expect(page.locator("#results-msi")).to_contain_text("21 patients, 7 deficient")
    expect(page.locator("#results-msi")).to_contain_text(f"{external_auroc:.2f} (")
    expect(page.locator("figcaption").first).to_contain_text("Figure 1. Patients and slides.")


def test_misclassified_patient_is_listed_with_a_map(patient_page):
    patient_page.check("#errors")
    expect(patient_page.locator("#patients tbody tr:visible")).to_contain_text(["hidden01"])
    patient_page.get_by_role("link", name="hidden01").click()
    expect(patient_page.locator(":target")).to_contain_text("Truth: deficient. Model: proficient")
    red, green, blue, _ = patient_page.locator(":target .overlay").evaluate(READ_FIRST_PIXEL)
    assert min(red, green) > 180  # negative tumor is yellow
    assert blue < 60


def test_patient_table_sorts_by_score_after_the_filter_is_cleared(patient_page):
    patient_page.check("#errors")
    patient_page.uncheck("#errors")
    patient_page.get_by_role("button", name="Score").click()
    scores = list(map(float, patient_page.locator("#patients tbody td:nth-child(6)").all_inner_texts()))
    assert len(scores) == 27
    assert scores == sorted(scores)


def test_firefox_sorts_patients_and_decodes_figures(study_directory, firefox):
    firefox.navigate((study_directory / "report/patients/msi.html").as_uri())
    firefox.find_element("css selector", "#patients th button").click()
    assert firefox.find_element("css selector", "#patients tbody td").text == "hidden00"
    firefox.navigate((study_directory / "report/index.html").as_uri())
    firefox.execute_script("document.images[0].scrollIntoView(); return document.images[0].decode()")
    assert firefox.execute_script("return document.images[0].naturalWidth") > 500


def test_report_omits_the_study_path_from_cell_outputs(study_directory):
    pages = list(study_directory.glob("report/notebooks/*.html"))
    assert len(pages) == 4  # without notebook 06, since the report covers only one of the two targets
    for path in pages:
        assert str(study_directory) not in path.read_text(), path


def test_real_notebooks_back_up_none_of_their_outputs(study_directory):
    assert not (study_directory / "results/replaced").exists()


def test_supplement_contains_one_image_per_figure(study_directory):
    """Images are named by their content, so this needs rendered figures."""
    assert len(list(study_directory.glob("supplement/pictures/*"))) == len(SUPPLEMENT_FIGURE_TITLES)

"""The notebooks in JupyterLab, opened by `make lab`."""

from playwright.sync_api import expect

from histoslam.commands.init import init_project
from support.documented_commands import LAB_PATTERN, list_documented_commands
from support.jupyterlab import open_jupyterlab, run_cell_in_jupyterlab

TIMEOUT_MS = 180_000


def run_all_cells(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def test_this_module_covers_the_documented_lab_command():
    assert list_documented_commands(LAB_PATTERN) == ["make lab"]


def test_make_lab_opens_the_overview_and_its_slider_redraws(tmp_path, browser):
    init_project(tmp_path)
    with open_jupyterlab(browser, tmp_path) as page:
        page.set_default_timeout(TIMEOUT_MS)
        expect(page.locator("h1")).to_contain_text("Can a slide tell us")
        run_all_cells(page)
        page.locator(".jp-Cell", has_text="How much does the denominator").scroll_into_view_if_needed()
        page.locator(".noUi-handle").scroll_into_view_if_needed()
        image = page.locator(".widget-output img")
        initial_source = image.get_attribute("src")
        track = page.locator(".noUi-base").bounding_box()
        page.mouse.click(track["x"] + 1, track["y"] + track["height"] / 2)
        expect(image).not_to_have_attribute("src", initial_source, timeout=TIMEOUT_MS)
        expect(page.locator(".widget-readout")).to_have_text("0.00")


def test_training_before_preprocessing_shows_an_error_without_a_traceback(tmp_path, browser):
    init_project(tmp_path)
    with open_jupyterlab(browser, tmp_path, "notebooks/02_training.ipynb") as page:
        run_all_cells(page)
        error = page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        expect(error).to_contain_text("Run `make preprocess` or notebook 01", timeout=TIMEOUT_MS)
        expect(error).not_to_contain_text("Traceback")


def test_relative_paths_resolve_from_the_project_directory(tmp_path, browser):
    source = "from histoslam.predict import predict\nprint('found', open('data/demo/study.toml').read(10))"
    with run_cell_in_jupyterlab(browser, tmp_path, source, "notebooks/mine.ipynb") as page:
        expect(page.locator(".jp-OutputArea")).to_contain_text("found # The demo", timeout=TIMEOUT_MS)

"""The observer quiz in Chromium, in Firefox and inside JupyterLab."""

import shutil

import pytest
from playwright.sync_api import expect

import histoslam as hs
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.pipeline.runner import read_study_notebook
from histoslam.synthesis.quiz import make_quiz, score_answers
from support.jupyterlab import run_cell_in_jupyterlab
from support.quiz_page import UNLOCK_MS, open_paused_page, start_quiz
from support.synthesis_studies import read_correct_answers, train_generator_study

WEBDRIVER_BACKSPACE = "\ue003"


@pytest.fixture(scope="module")
def generator_study(tmp_path_factory, training_config, synthesis_config):
    return train_generator_study(tmp_path_factory.mktemp("generators"), training_config, synthesis_config)


@pytest.fixture
def study(generator_study, tmp_path):
    return hs.open_study(shutil.copytree(generator_study, tmp_path / "study"))


@pytest.fixture
def quiz(study):
    plan = study.synthesis("msi")
    return make_quiz(plan, plan.recipes[0])


def press_keys(page, keys):
    for key in keys:
        page.clock.run_for(UNLOCK_MS)
        page.keyboard.press(key)
    page.clock.run_for(UNLOCK_MS)


def save_answers(page, study, extra_suffix=""):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(study.paths.quiz_answers / (download.value.suggested_filename + extra_suffix))


def test_offline_quiz_resumes_accepts_a_correction_and_separates_attempts(study, quiz, browser):
    correct_keys = [answer[0] for answer in read_correct_answers(quiz)]
    wrong_keys = [{"r": "s", "s": "r"}[key] for key in correct_keys]
    observer = "=<b>test script, with a name that goes on for long"
    page, requested_urls = open_paused_page(browser), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(quiz.page.as_uri())
    start_quiz(page, observer)
    assert page.locator("#tile").evaluate("image => image.naturalWidth") == 32
    press_keys(page, correct_keys[:50])
    page.reload()
    expect(page.locator("#count")).to_have_text("Tile 51 of 100")
    press_keys(page, wrong_keys[50:])
    save_answers(page, study)
    press_keys(page, ["Backspace", "Backspace", correct_keys[-1]])  # only the last answer can be undone
    save_answers(page, study, ".txt")

    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#again")
    start_quiz(page, observer)
    press_keys(page, correct_keys)
    save_answers(page, study)

    scores = score_answers(study, "msi")
    assert scores.observer.tolist() == [observer] * 2
    assert sorted(scores.correct) == [51, 100]
    assert [url for url in requested_urls if not url.startswith(("file:", "data:", "blob:"))] == []


def press_keys_in_firefox(firefox, keys):
    # Marionette has no mock clock, so timers fire at once. `renderPage` replaces the one that is pending.
    firefox.execute_script("window.setTimeout = (callback) => callback(); renderPage();", sandbox=None)
    for key in keys:
        firefox.actions.sequence("key", "keyboard").key_down(key).key_up(key).perform()


def test_quiz_resumes_and_accepts_a_correction_in_firefox(study, quiz, firefox):
    study.paths.quiz_answers.mkdir(exist_ok=True)
    firefox.navigate(quiz.page.as_uri())
    for attempt_index, last_key in enumerate("rs"):
        firefox.find_element("id", "observer").send_keys("test script")
        firefox.find_element("css selector", "option[value=pathologist]").click()
        firefox.find_element("css selector", "#start button").click()
        press_keys_in_firefox(firefox, "r" * 50)
        firefox.refresh()
        assert firefox.find_element("id", "count").text == "Tile 51 of 100"
        press_keys_in_firefox(firefox, "r" * 50 + WEBDRIVER_BACKSPACE + last_key)
        answers_json = firefox.find_element("id", "text").get_property("value")
        (study.paths.quiz_answers / f"{attempt_index}.json").write_text(answers_json)
        firefox.find_element("id", "again").click()
        firefox.switch_to_alert().accept()  # the page warns that the answers may be unsaved
    scores = score_answers(study, "msi")
    assert scores.attempt.nunique() == 2
    assert scores.correct[0] == 50
    assert scores.correct[1] == (51 if read_correct_answers(quiz)[-1] == "synthetic" else 49)


def test_quiz_accepts_an_answer_inside_jupyterlab(generator_study, tmp_path, browser):
    notebook = read_study_notebook(BUNDLED_PROJECT_DIRECTORY / "notebooks/07_observer_quiz.ipynb")
    _, *code_cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    parameters_cell = f"study = {str(generator_study / 'study.toml')!r}\ntarget = 'msi'"
    source = "\n".join([parameters_cell, *code_cells])
    source_before_scoring = source[: source.index("scores = ")].replace("\n\n", "\n")
    with run_cell_in_jupyterlab(browser, tmp_path, source_before_scoring) as page:
        page.set_default_timeout(180_000)  # the kernel first imports torch and samples the tiles
        frame = page.frame_locator("iframe[title=Quiz]")
        start_quiz(frame, "test script")
        frame.locator("#synthetic").click()
        expect(frame.locator("#count")).to_have_text("Tile 2 of 100")

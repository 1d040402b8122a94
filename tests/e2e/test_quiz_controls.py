"""Accidental input in the observer quiz loses no answer. The page has three simulated tiles."""

import base64
import json
from importlib.resources import files

import cv2
import numpy as np
import pytest

from support.images import CLASS_COLORS, make_noisy_tile
from support.quiz_page import UNLOCK_MS, open_paused_page, start_quiz

TILE_COUNT = 3


@pytest.fixture
def page(browser, tmp_path):
    """A started quiz on a phone's screen, unlocked at its first tile."""
    tile = make_noisy_tile(CLASS_COLORS["MSI"], np.random.default_rng(0), 64)
    images = [base64.b64encode(cv2.imencode(".jpg", tile)[1]).decode()] * TILE_COUNT
    content = json.dumps({"format": 1, "quiz": "test", "simulated": True, "images": images})
    template = files("histoslam.synthesis").joinpath("quiz.html").read_text(encoding="utf-8")
    (path := tmp_path / "quiz.html").write_text(template.replace("/*QUIZ*/null", content), encoding="utf-8")
    page = open_paused_page(browser, viewport={"width": 390, "height": 800}, has_touch=True)
    page.goto(path.as_uri())
    start_quiz(page, "test script")
    page.clock.run_for(UNLOCK_MS)
    return page


def answer_tiles(page, count):
    for _ in range(count):
        page.keyboard.press("r")
        page.clock.run_for(UNLOCK_MS)


def get_answer_count(page):
    return page.evaluate("JSON.parse(localStorage.getItem('histoslam-quiz-test'))?.answers.length")


def get_center(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_double_click_answers_one_tile(page):
    for _ in range(2):
        page.mouse.click(*get_center(page, "#real"))
        page.clock.run_for(300)
    assert get_answer_count(page) == 1


def test_held_key_answers_one_tile(page):
    page.focus("#real")
    for _ in range(4):
        page.keyboard.down("Enter")
        page.clock.run_for(UNLOCK_MS)
    assert get_answer_count(page) == 1


@pytest.mark.parametrize("second_key", ["r", "Backspace"])
def test_key_is_ignored_during_the_lock(page, second_key):
    page.keyboard.press("r")
    page.clock.run_for(300)
    page.keyboard.press(second_key)
    assert get_answer_count(page) == 1


@pytest.mark.parametrize("selector", ["#again", "#back"])
def test_buttons_are_locked_after_the_last_answer(page, selector):
    page.on("dialog", lambda dialog: dialog.accept())
    answer_tiles(page, TILE_COUNT - 1)
    page.touchscreen.tap(*get_center(page, "#synthetic"))
    page.clock.run_for(300)
    page.touchscreen.tap(*get_center(page, selector))
    assert get_answer_count(page) == TILE_COUNT


def test_no_button_moves_to_the_answer_buttons_after_the_last_answer(page):
    answer_tiles(page, TILE_COUNT - 1)
    answer_box = page.locator("#synthetic").bounding_box()
    answer_tiles(page, 1)
    assert page.locator("#extras").bounding_box()["y"] >= answer_box["y"] + answer_box["height"]


def test_new_observer_needs_confirmation_after_a_cancelled_save(page):
    answer_tiles(page, TILE_COUNT)
    with page.expect_download() as download:
        page.click("#save")
    download.value.cancel()
    page.on("dialog", lambda dialog: dialog.dismiss())
    page.click("#again")
    assert get_answer_count(page) == TILE_COUNT

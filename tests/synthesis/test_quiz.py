"""The observer quiz: the content of its page, and the scoring of answer files."""

import base64
import json
import re
import shutil

import pandas as pd
import pytest
from scipy.stats import beta, binom

import histoslam as hs
from histoslam.exceptions import InputError
from histoslam.preprocessing.tile_store import open_store
from histoslam.synthesis.quiz import make_quiz, score_answers
from support.synthesis_studies import get_jpeg_header, read_correct_answers, write_answers


@pytest.fixture(scope="module")
def quiz_plan(generator_study, tmp_path_factory):
    directory = shutil.copytree(generator_study, tmp_path_factory.mktemp("quiz") / "study")
    return hs.open_study(directory).synthesis("msi")


@pytest.fixture(scope="module")
def quiz(quiz_plan):
    return make_quiz(quiz_plan, quiz_plan.recipes[0])


@pytest.fixture
def answer_key(quiz):
    return pd.DataFrame(json.loads(quiz.key.read_text()))


@pytest.fixture
def page_data(quiz):
    return json.loads(re.search(r"const quiz = (.*);", quiz.page.read_text())[1])


@pytest.fixture
def page_jpegs(page_data):
    return [base64.b64decode(image) for image in page_data["images"]]


def test_quiz_is_balanced_by_source_and_class(answer_key):
    assert answer_key.groupby(["truth", "class"]).size().tolist() == [25] * 4


def test_quiz_is_shuffled(answer_key):
    run_count = (answer_key.truth != answer_key.truth.shift()).sum()
    assert 30 < run_count < 70


def test_another_copy_of_the_study_gives_the_same_page(quiz, plan):
    assert make_quiz(plan, plan.recipes[0]).page.read_text() == quiz.page.read_text()


def test_page_does_not_contain_the_answer_key(page_data):
    assert set(page_data) == {"format", "quiz", "simulated", "images"}


def test_jpeg_headers_do_not_reveal_the_source(page_jpegs):
    assert len(set(map(get_jpeg_header, page_jpegs))) == 1


def test_real_tiles_are_from_non_members_and_match_the_answer_key(quiz_plan, page_jpegs, answer_key):
    non_member_tiles = quiz_plan.recipes[0].non_member_tiles.store_resized(32)
    real_jpegs = {open_store(path).read_jpeg(index) for path, index in non_member_tiles.get_locations()}
    assert [jpeg in real_jpegs for jpeg in page_jpegs] == (answer_key.truth == "real").tolist()


@pytest.fixture
def study(quiz_plan):
    """The study of `quiz`. Its answer files are deleted after the test."""
    yield quiz_plan.study
    shutil.rmtree(quiz_plan.study.paths.quiz_answers)


@pytest.fixture
def answers(quiz):
    """Correct for all 50 real tiles, and for 11 of 50 synthetic tiles."""
    correct_answers = read_correct_answers(quiz)
    wrong_indices = [index for index, answer in enumerate(correct_answers) if answer == "synthetic"][:39]
    return ["real" if index in wrong_indices else answer for index, answer in enumerate(correct_answers)]


@pytest.fixture
def scores(study, quiz, answers):
    write_answers(study, quiz, "a.json", answers)
    return score_answers(study, "msi")


def test_rates_treat_real_as_the_positive_class(scores):
    expected = {"accuracy": 0.61, "sensitivity": 1, "specificity": 11 / 50, "ppv": 50 / 89, "npv": 1}
    assert scores[list(expected)].to_dict("records") == [expected]


def test_accuracy_has_an_exact_binomial_interval_and_p_value(scores):
    [row] = scores.itertuples()
    assert row.accuracy_low == pytest.approx(beta.ppf(0.025, 61, 40))
    assert row.accuracy_high == pytest.approx(beta.ppf(0.975, 62, 39))
    assert row.p == pytest.approx(2 * binom.sf(60, 100, 0.5))


def test_forest_plot_shows_the_accuracy(scores):
    figure = hs.plot_forest(scores, "", row="observer", color="role", value="accuracy")
    assert list(figure.axes[0].lines[-1].get_xdata()) == [0.61]


def test_duplicate_answer_file_counts_once(study, quiz, answers):
    write_answers(study, quiz, "a.json", answers)
    write_answers(study, quiz, "a (1).json", answers)
    assert score_answers(study, "msi").correct.tolist() == [61]


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"answers": ["real"]}, "needs 100 answers"),
        ({"quiz": "../x"}, "does not have"),
        ({"attempt": "1"}, "the same attempt"),
    ],
)
def test_invalid_answer_file_is_named_in_the_error(study, quiz, fields, expected_error):
    write_answers(study, quiz, "a.json", ["real"] * 100, {"attempt": "1"})
    write_answers(study, quiz, "b.json", ["synthetic"] * 100, fields)
    with pytest.raises(InputError, match=rf"b\.json: .*{expected_error}"):
        score_answers(study, "msi")

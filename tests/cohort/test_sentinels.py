"""`find_sentinels` reports missing-value codes, and accepts skewed measurements."""

import numpy as np
import pandas as pd
import pytest

from histoslam.cohort.labels import find_sentinels
from support.real_data import REAL_DATA, requires_real_data

SAMPLERS = {
    "mutation_burden": lambda rng, size: rng.lognormal(rng.choice([1, 4], size, p=[0.85, 0.15]), 0.6).round(
        2
    ),
    "log_normal": lambda rng, size: rng.lognormal(3, 2, size).round(1),
    "days": lambda rng, size: rng.exponential(900, size).round(),
    "months": lambda rng, size: rng.exponential(30, size).round(),
    "age": lambda rng, size: rng.normal(65, 12, size).round(),
    "signed_score": lambda rng, size: rng.normal(0, 10, size).round(),
}


def draw_samples(name, count):
    rng = np.random.default_rng(0)
    return [SAMPLERS[name](rng, rng.integers(20, 300)).tolist() for _ in range(count)]


@pytest.mark.parametrize("name", SAMPLERS)
def test_valid_samples_have_no_sentinel(name):
    assert [value for sample in draw_samples(name, 100) for value in find_sentinels(sample)] == []


@pytest.mark.parametrize("name", ["months", "age", "signed_score"])
@pytest.mark.parametrize("codes", [[-999], [-99], [999], [999.9], [9999], [-999, 9999], [998, 999], [1e9]])
def test_single_codes_are_found(name, codes):
    assert all(find_sentinels(sample + codes) == codes for sample in draw_samples(name, 5))


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([*range(50, 80), -1], [-1]),
        ([*range(100), -1, -1, -1], [-1]),
        ([0.13, 0.25, 0.52, 0.91, -1], [-1]),
        ([*range(0, 3000, 37), 999, 999], [999]),
        ([0, 1, 2, 3, 9, 9], [9]),
        ([*range(40, 90), 99], []),
        ([-2, -1, -1, -1, 0, 1, 2], []),
        ([*range(1, 10), 9, 9, 9], []),
        ([999], []),
        ([], []),
    ],
)
def test_codes_that_could_be_measurements_depend_on_the_other_values(numbers, expected):
    assert find_sentinels(numbers) == expected


@requires_real_data
def test_cbioportal_table_has_no_sentinel():
    table = pd.read_csv(next(REAL_DATA.glob("tcga-crc/coadread*.tsv")), sep="\t").select_dtypes("number")
    assert [name for name in table if find_sentinels(table[name].dropna())] == []

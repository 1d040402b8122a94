"""Simulations of hospitals that differ in prevalence, features and scores."""

import numpy as np
import pandas as pd
from scipy.stats import norm

import histoslam as hs
from histoslam.evaluation import confounders
from histoslam.metrics.concordance import Concordance
from support.bags import make_synthetic_bags

PATIENT_COUNT = 240
CONFOUNDED_PREVALENCES = [0.85] * 2 + [0.05] * 6
EQUAL_PREVALENCES = [0.3] * 8
TRUE_WITHIN_HOSPITAL_AUROC = norm.cdf(0.5**0.5)


def simulate_hospital_bags(study, prevalences, *, signal, seed=0, tile_counts=(4, 4)):
    """Return bags from one hospital for each of `prevalences`. MSI and MSS slides have `tile_counts` tiles.

    Each hospital shifts all 20 features. The label MSI shifts feature 0 by `signal`.
    """
    rng = np.random.default_rng(seed)
    hospital_indices = np.arange(PATIENT_COUNT) % len(prevalences)
    is_msi = rng.random(PATIENT_COUNT) < np.array(prevalences)[hospital_indices]
    hospital_means = rng.normal(size=(len(prevalences), 20))
    slide_means = hospital_means[hospital_indices] + rng.normal(size=(PATIENT_COUNT, 20))
    slide_means[:, 0] += signal * is_msi
    return make_synthetic_bags(
        study,
        np.where(is_msi, "MSI", "MSS"),
        slide_means,
        tile_counts=np.where(is_msi, *tile_counts),
        hospitals=[f"H{index}" for index in hospital_indices],
        rng=rng,
    )


def cross_validate_default(bags, **options):
    return hs.cross_validate([hs.standard_methods(bags)["default"]], bags, **options)


def has_shortcut_warning(study, prevalences, signal, seed):
    """Return whether the audit of one simulated cohort warns of a hospital shortcut."""
    bags = simulate_hospital_bags(study, prevalences, signal=signal, seed=seed)
    return confounders.audit_hospital_shortcut(cross_validate_default(bags, calls=False).table, 0).is_warning


def simulate_within_hospital_interval(rng):
    """Return the 95% interval of the within-hospital AUROC, for three hospitals with offset scores."""
    hospital_indices = np.repeat([0, 1, 2], [120, 60, 30])
    labels = rng.random(210) < np.array([0.15, 0.4, 0.7])[hospital_indices]
    scores = rng.normal(labels - 2.0 * hospital_indices)
    return Concordance.from_rows(pd.DataFrame({"label": labels}), scores, hospital_indices).interval

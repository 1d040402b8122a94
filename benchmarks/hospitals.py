"""What the hospital terms add, how often the audit warns, and how often a slide is out of distribution.

    python benchmarks/hospitals.py STUDY TARGET

The study must be preprocessed, and name its hospitals. The labels of the audit's table are simulated.
"""

import sys

import numpy as np
import pandas as pd

import histoslam as hs
from histoslam.evaluation.confounders import audit_hospital_shortcut
from histoslam.evaluation.tables import sort_by_bag
from histoslam.metrics.concordance import Concordance
from histoslam.pipeline.models import fit_ood_detector

DRAW_COUNT, SHIFT = 20, 0.06  # of every feature, in standard deviations between tiles


def audit_simulated_label(bags, probabilities, shift, rng):
    """Return whether the audit warns, and the AUROC, for a label that moves each feature by `shift`."""
    positive, features = rng.random(len(probabilities)) < probabilities, bags.tiles.features(bags.encoder)
    direction = rng.choice([-shift, shift], features.shape[1]) * features.std(axis=0)
    features += np.outer(positive[bags.tile_bag_indices], direction).astype(np.float32)
    simulated = bags.relabeled(np.where(positive, "yes", "no"), ("yes", "no")).dealt().with_features(features)
    scores = hs.cross_validate([hs.standard_methods(simulated)["default"]], simulated, calls=False)
    return audit_hospital_shortcut(scores.table, 0).is_warning, scores.aurocs().auroc.item()


def fit_without_hospitals(bags, classes):
    return hs.robust_head(bags.assign_columns(hospital=""), classes)


def print_gain_of_hospital_terms(bags, by):
    """Print the default's mean AUROC over five repeats, with and without its hospital terms."""
    default = hs.standard_methods(bags)["default"]
    plain = hs.Method(
        "plain", fit=fit_without_hospitals, normal_class=default.normal_class, pool=default.pool
    )
    tables = [hs.cross_validate([default, plain], repeat, calls=False).table for repeat in bags.deals(5, by)]
    with_terms, without_terms = (
        Concordance.average(
            [Concordance.from_rows(sort_by_bag(table[table.method == name])) for table in tables]
        )
        for name in ("default", "plain")
    )
    gain = "{difference:+.3f} ({difference_low:+.3f} to {difference_high:+.3f})"
    print(
        f"Folds by {by}: {with_terms.value:.3f} with the hospital terms, {without_terms.value:.3f} without:",
        gain.format(**with_terms.compare_with(without_terms)),
    )


def iter_ood_flags(bags):
    for fold in bags.slides.fold.unique():
        train, test = bags.split(fold)
        detector = fit_ood_detector(train.dealt(), bags.encoder)
        for _, features in test.where(test.slides.tissue == "tumor").tiles.iter_slide_features(bags.encoder):
            yield detector.is_out_of_distribution(detector.compute_distances(features).mean())


if __name__ == "__main__":
    bags, rng = hs.open_study(sys.argv[1]).bags(sys.argv[2]).in_memory(100_000), np.random.default_rng(0)
    for by in ("patient", "hospital"):
        print_gain_of_hospital_terms(bags, by)
    hospital = bags.slides.hospital.groupby(bags.bag_indices).first().loc[0:]
    largest = hospital.value_counts().index[:6]
    rows = []
    for _ in range(DRAW_COUNT):
        is_selected = hospital.isin(rng.choice(largest, 2, replace=False))
        rows += [
            (
                "hospital alone: 85% in two, 5% elsewhere",
                *audit_simulated_label(bags, np.where(is_selected, 0.85, 0.05), 0, rng),
            ),
            (
                "tissue alone: 30% everywhere",
                *audit_simulated_label(bags, np.full(len(is_selected), 0.3), SHIFT, rng),
            ),
            (
                "tissue, unevenly: 50% in two, 20% elsewhere",
                *audit_simulated_label(bags, np.where(is_selected, 0.5, 0.2), SHIFT, rng),
            ),
        ]
    print(
        pd.DataFrame(rows, columns=["label", "warned", "auroc"])
        .groupby("label")
        .agg({"warned": "sum", "auroc": "mean"})
    )
    flags = [flag for repeat in bags.deals(5, "hospital") for flag in iter_ood_flags(repeat)]
    print(f"Out of distribution at unseen hospitals: {sum(flags)} of {len(flags)} slides, in up to 5 repeats")

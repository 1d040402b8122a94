"""Stains fitted per tile, per slide, or left alone: a tile head's AUROC for every target.

    python benchmarks/stains.py STUDY

Cross-validation is the mean of five repeats. Give it no study whose test cohort is to stay untouched.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import histoslam as hs
from histoslam.config.schema import Review
from histoslam.metrics.roc import compute_auroc

VARIANTS = {"tile": {"stain_fit": "tile"}, "slide": {"stain_fit": "slide"}, "none": {"normalize": False}}


def measure_aurocs(study):
    study.preprocess()
    review = study.settings.review
    for target in study.inventory.targets:
        bags = study.bags(target)
        method = hs.Method("wide", fit=hs.wide_head, normal_class=bags.has_normal_class)
        sample = bags.in_memory(review.max_tiles)
        for repeat in range(review.repeats):
            scores = hs.cross_validate([method], sample.dealt(repeat + 1), calls=False)
            yield target, "cv", scores.aurocs().auroc.mean()
        if len((external := study.bags(target, "external")).slides):
            table = hs.score([method.fit(bags)], external).table
            yield target, "external", compute_auroc(table.label, table.score)


if __name__ == "__main__":
    base_settings, rows = hs.open_study(sys.argv[1]).settings, []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for variant, changes in VARIANTS.items():
            settings = base_settings.model_copy(
                update={"tiling": base_settings.tiling.model_copy(update=changes), "review": Review()}
            )
            rows += [
                (variant, *row)
                for row in measure_aurocs(hs.Study(Path(temporary_directory) / "study.toml", settings))
            ]
    table = pd.DataFrame(rows, columns=["stains", "target", "evaluation", "auroc"])
    print(table.pivot_table("auroc", ["evaluation", "target"], "stains", sort=False).round(3).to_string())

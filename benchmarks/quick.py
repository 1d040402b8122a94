"""How often a quick call is the whole slide's, on constructed slides of real tiles.

    python benchmarks/quick.py STUDY TARGET

STUDY is trained, and has an external cohort. A slide is 5,040 tiles in 200 patches, and a patch repeats one
external tile. Half of the slides are one patient's. The others mix two, so as to land beside a threshold.
"""

import sys
from itertools import count

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import histoslam as hs
from histoslam.inference.model import OOD_REASON, SavedModel, classify_bag
from histoslam.inference.scoring import (
    INITIAL_TILE_COUNT,
    SAMPLE_GROWTH_FACTOR,
    TileSample,
    compute_score_interval,
    should_stop_sampling,
)
from histoslam.wsi.grid import Grid, sample_stratified_order

GRID, PATCH_COUNT, SLIDE_COUNT = Grid(72, 70), 200, 600
GRID_INDICES = np.arange(GRID.rows * GRID.columns)


def classify(model, probabilities, distances):
    reason = OOD_REASON if model.classifier.familiarity.is_out_of_distribution(distances.mean()) else ""
    [row] = classify_bag(model, probabilities, reason)
    return row["score"], (row["reason"][:10], row.get("call"), row.get("ruled_out"))


def construct_slide(model, probabilities, patients, rng, is_borderline):
    """Return the index of the tile at each grid position."""
    positions = np.c_[np.divmod(GRID_INDICES, GRID.columns)]
    patch = KDTree(positions[rng.choice(GRID_INDICES, PATCH_COUNT, replace=False)]).query(positions)[1]
    threshold = model.thresholds[rng.choice(["threshold", "rule_out_threshold"])].item()
    while True:
        first, second = (rng.choice(patients[n], PATCH_COUNT)[patch] for n in rng.choice(len(patients), 2))
        mixes = [np.where(patch < share, second, first) for share in range(0, PATCH_COUNT, 10)]
        margins = np.array(
            [model.pool(probabilities[mix], model.metadata.target_classes)[0] - threshold for mix in mixes]
        )
        if not is_borderline or margins.min() < 0 < margins.max():
            return mixes[np.abs(margins).argmin() if is_borderline else 0]


def compare_quick_call(model, probabilities, distances, rng):
    order = sample_stratified_order(GRID, GRID_INDICES, rng)
    for analysis_index in count():
        read = np.sort(order[: INITIAL_TILE_COUNT * SAMPLE_GROWTH_FACTOR**analysis_index])
        sample = TileSample(probabilities[read], distances[read], len(read), len(GRID_INDICES) - len(read))
        if not sample.unread_count or should_stop_sampling(model, sample):
            break
    score, full_call = classify(model, probabilities, distances)
    low, high = compute_score_interval(model, sample)[:, 0] if sample.unread_count else (0, 1)
    same = classify(model, sample.probabilities, sample.distances)[1] == full_call
    return {"tiles": len(read), "same_call": same, "within_limits": low <= score <= high}


def measure_agreement(study, target):
    model, bags = (
        SavedModel.from_directory(study.paths.get_model_directory(target)),
        study.bags(target, "external"),
    )
    features, rng = bags.tiles.features(bags.encoder), np.random.default_rng(0)
    probabilities, distances = (
        model.classifier.probabilities(features),
        model.classifier.familiarity.compute_distances(features),
    )
    patients, rows = list(bags.tiles.table.groupby("patient", observed=True).indices.values()), []
    for index in range(SLIDE_COUNT):
        tiles = construct_slide(model, probabilities, patients, rng, index % 2)
        result = compare_quick_call(model, probabilities[tiles], distances[tiles], rng)
        rows.append({"slides": "borderline" if index % 2 else "one patient's"} | result)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    table = measure_agreement(hs.open_study(sys.argv[1]), sys.argv[2]).groupby("slides")
    print(table.agg({"tiles": ["size", "median", "mean"], "same_call": "sum", "within_limits": "sum"}))

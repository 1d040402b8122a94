"""Fidelity against training time, for each generator of a study that `make synthesis` has trained.

python benchmarks/generators.py STUDY TARGET
"""

import sys

import pandas as pd

import histoslam as hs
from histoslam.synthesis.generators import TrainedGenerator, get_checkpoint_directory, load_current_generator
from histoslam.utils.io import hash_file

CHECKPOINT_INDICES = [0, 1, 2, -1]  # the first three tenths of the run, and its end

if __name__ == "__main__":
    plan = hs.open_study(sys.argv[1]).synthesis(sys.argv[2], as_trained=True)
    evaluator, rows = hs.Yardstick(plan), []
    for recipe in plan.recipes:
        final = load_current_generator(plan, recipe)
        for checkpoint in final.history.iloc[CHECKPOINT_INDICES].itertuples():
            weights = get_checkpoint_directory(plan, recipe) / f"{checkpoint.iteration}.safetensors"
            row = evaluator.measure_generator(
                TrainedGenerator(weights, final.metadata | {"digest": hash_file(weights)})
            )
            rows.append(row | {"iteration": checkpoint.iteration, "minutes": checkpoint.seconds / 60})
    table = pd.DataFrame(rows)[["generator", "iteration", "minutes", "kid", "frechet", "precision", "recall"]]
    print(table.round(3).to_string(index=False))

"""Simulated cohorts of precut tiles."""

import numpy as np

from support.images import CLASS_COLORS, make_noisy_tile, write_image


def write_tile_cohort(
    directory, name, labels, *, role="train", normal_every=2, seed=0, colors=CLASS_COLORS, tile_count=4
):
    """Write a cohort in which a tile's color is its class, and return its section of study.toml.

    Each patient has a tumor slide of `tile_count` tumor tiles. Unless `normal_every` is 0, that slide also
    has up to two normal tiles, and every `normal_every`-th patient has a normal slide.
    """
    rng = np.random.default_rng([seed, *name.encode()])
    slide_rows, clinical_rows = ["PATIENT,FILENAME,TISSUE"], ["PATIENT,MSI"]
    for patient_index, label in enumerate(labels):
        patient = f"{name}{patient_index:02}"
        clinical_rows.append(f"{patient},{label}")
        normal_count = patient_index % 3 if normal_every else 0
        classes_by_tissue = {"tumor": [label or "MSS"] * tile_count + ["normal"] * normal_count}
        if normal_every and patient_index % normal_every == 0:
            classes_by_tissue["normal"] = ["normal"] * 4
        for tissue, tile_classes in classes_by_tissue.items():
            slide = f"{patient}-{tissue}"
            slide_rows.append(f"{patient},{slide},{tissue}")
            for tile_index, tile_class in enumerate(tile_classes):
                file_name = f"{slide}_({tile_index % 2 * 500},{tile_index // 2 * 500}).jpg"
                write_image(directory / name / slide / file_name, make_noisy_tile(colors[tile_class], rng))
    (directory / f"{name}_slides.csv").write_text("\n".join(slide_rows))
    (directory / f"{name}_clinical.csv").write_text("\n".join(clinical_rows))
    return (
        f'[cohorts.{name}]\nrole = "{role}"\ntiles = "{name}"\nnormalized = true\ntile_um = 256\n'
        f'slide_table = "{name}_slides.csv"\nclinical_table = "{name}_clinical.csv"\n'
    )

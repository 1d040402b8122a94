"""Simulated h5 feature files, and cohorts of them."""

import h5py
import numpy as np
import pandas as pd


def write_features(path, features, tool="stamp2", encoder="uni2", tile_um=256):
    """Write `features` in the layout of `tool`, on a grid of 512 px at 0.5 µm with eight tiles to a row."""
    rows, columns = np.divmod(np.arange(len(features)), 8)
    positions = np.c_[columns, rows] + 3
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if tool == "stamp2":
            file["feats"] = features.astype("f2")
            file["coords"] = (positions * tile_um + 0.01).astype("f4")
            file.attrs.update(
                extractor=f"{encoder}-0a1b2c3d", unit="um", tile_size_um=tile_um, feat_type="tile"
            )
        elif tool == "stamp1":
            file["feats"] = np.vstack([features, -features]).astype("f2")
            file["coords"] = np.tile(positions * 224, (2, 1))
            file["augmented"] = np.arange(2 * len(features)) >= len(features)
            file.attrs["extractor"] = f"STAMP-extract-1.1.1_{encoder}"
        else:
            file["features"] = features.astype("f2").astype("f4")
            file["coords"] = positions * 512
        if tool == "trident":
            file["features"].attrs["encoder"] = {"uni2": "uni_v2"}.get(encoder, encoder)
            file["coords"].attrs.update(
                patch_size=2 * tile_um, patch_size_level0=512, target_magnification=20, overlap=0, name="None"
            )


def write_feature_cohort(
    directory, name, patient_count, *, role="train", tool="stamp2", width=16, tile_count=12, normal_every=2
):
    """Write a cohort of feature files, and return its section of study.toml.

    Feature 0 separates normal tissue. Feature 1 is the latent trait that determines MSI, SCORE and survival.
    """
    rng = np.random.default_rng([*name.encode()])
    slide_rows, clinical_rows = [], []
    for index in range(patient_count):
        patient = f"{name}{index:03}"
        trait = rng.normal()
        has_normal_slide = normal_every and index % normal_every == 0
        for tissue in ["tumor", "normal"] if has_normal_slide else ["tumor"]:
            features = rng.normal(size=(tile_count, width))
            is_normal = (np.arange(tile_count) < index % 5) | (tissue == "normal")
            features[:, :2] += np.where(is_normal[:, None], [8, 0], [0, 2 * trait])
            write_features(directory / name / f"{patient}.{tissue}.h5", features, tool)
            slide_rows.append((patient, f"{patient}.{tissue}.h5", tissue))
        death_time = rng.exponential(30 * np.exp(-trait))
        censoring_time = rng.uniform(0, 80)
        clinical_rows.append(
            {
                "PATIENT": patient,
                "MSI": "MSI" if trait > 0.3 else "MSS",
                "SCORE": round(50 + 10 * trait, 2),
                "MONTHS": round(min(death_time, censoring_time)),
                "STATUS": "dead" if death_time < censoring_time else "alive",
                "AGE": int(rng.integers(40, 90)),
                "SITE": f"H{index % 4}",
                "FOLD": index // 4 % 2,
            }
        )
    slides = pd.DataFrame(slide_rows, columns=["PATIENT", "FILENAME", "TISSUE"])
    slides.to_csv(directory / f"{name}_slides.csv", index=False)
    pd.DataFrame(clinical_rows).to_csv(directory / f"{name}_clinical.csv", index=False)
    return (
        f'[cohorts.{name}]\nrole = "{role}"\nfeatures = "{name}"\n'
        f'slide_table = "{name}_slides.csv"\nclinical_table = "{name}_clinical.csv"\n'
    )

"""A simulated cohort of feature files on which the methods differ, and none has an AUROC of 1."""

import numpy as np
import pandas as pd

from support.feature_cohorts import write_features

TILE_COUNT = 24
FEATURE_COUNT = 6


def write_diluted_cohort(directory, name, patient_count, *, role="train"):
    """Write a cohort whose tumor slides are 20 to 85% normal tissue, and return its section of study.toml.

    Feature 0 separates normal tissue from tumor. Feature 1 separates MSI from MSS, with an overlap between
    patients. In feature 1, normal tissue has the mean of MSS, and varies between patients regardless of their
    label. Every patient has the slides `<patient>.tumor` and `<patient>.normal`.
    """
    rng = np.random.default_rng([*name.encode()])
    slide_rows, clinical_rows = [], []
    for index in range(patient_count):
        patient = f"{name}{index:03}"
        is_msi = index % 2 == 0
        tumor_mean = [0, rng.normal(1 if is_msi else -1, 0.8)]
        normal_mean = [6, rng.normal(-1, 2)]
        normal_fractions = {"tumor": rng.uniform(0.2, 0.85), "normal": 1}
        for tissue, normal_fraction in normal_fractions.items():
            is_normal = np.arange(TILE_COUNT) < round(normal_fraction * TILE_COUNT)
            features = rng.normal(size=(TILE_COUNT, FEATURE_COUNT))
            features[:, :2] += np.where(is_normal[:, None], normal_mean, tumor_mean)
            write_features(directory / name / f"{patient}.{tissue}.h5", features)
            slide_rows.append({"PATIENT": patient, "FILENAME": f"{patient}.{tissue}.h5", "TISSUE": tissue})
        clinical_rows.append({"PATIENT": patient, "MSI": "MSI" if is_msi else "MSS"})
    pd.DataFrame(slide_rows).to_csv(directory / f"{name}_slides.csv", index=False)
    pd.DataFrame(clinical_rows).to_csv(directory / f"{name}_clinical.csv", index=False)
    return (
        f'[cohorts.{name}]\nrole = "{role}"\nfeatures = "{name}"\n'
        f'slide_table = "{name}_slides.csv"\nclinical_table = "{name}_clinical.csv"\n'
    )

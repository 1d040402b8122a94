"""Patients, labels, covariates and folds."""

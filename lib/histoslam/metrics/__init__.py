"""The AUROC, the C-index, thresholds and calibration, with intervals, computed from arrays and tables."""

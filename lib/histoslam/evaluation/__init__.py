"""Cross-validation, result tables, the confounder audit and heatmaps. Nothing here reads a study file."""

"""Tiling, quality control, stain normalization and the tile store."""

"""Pretrained encoders, and the features that they compute."""

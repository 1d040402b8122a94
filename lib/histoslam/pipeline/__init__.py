"""Stages, their manifests and the runner: the layer that writes a study's results."""

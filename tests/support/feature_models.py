"""Training a model quickly, for tests of the feature files that it reads."""

import histoslam as hs


def save_main_model(study):
    """Save only the main model of the target "msi", and return its directory."""
    bags = study.bags("msi")
    methods = {"default": hs.standard_methods(bags)["default"]}
    hs.save_models(study.stage("train", "msi"), methods, bags, hs.cross_validate(methods, bags).thresholds)
    return study.paths.get_model_directory("msi")

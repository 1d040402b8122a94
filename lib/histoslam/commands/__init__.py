"""The commands of `histoslam`: run, evaluate, compare, export-features and init."""

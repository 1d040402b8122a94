"""The schema and loader of study.toml, the paths of a study, and backups of its outputs."""

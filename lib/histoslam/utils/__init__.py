"""General-purpose helpers that do not depend on pathology or on the study configuration."""

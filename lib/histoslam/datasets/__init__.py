"""Cohorts that are downloaded or simulated."""

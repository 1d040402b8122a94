"""The histology CGAN: generators, their audits, and classifiers trained on synthetic tiles."""

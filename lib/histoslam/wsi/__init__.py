"""File formats: whole-slide images, h5 feature files and annotations."""

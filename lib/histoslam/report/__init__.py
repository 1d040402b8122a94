"""The HTML report and the anonymous supplement."""

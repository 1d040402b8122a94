"""Figures. Each function takes data and returns a Matplotlib `Figure`."""

"""Code shared by the tests. Every generated input is simulated."""

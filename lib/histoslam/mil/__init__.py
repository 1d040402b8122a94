"""Multiple-instance learning: bags, heads, pooling and methods. It knows no study files."""

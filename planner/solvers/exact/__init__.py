"""The proved best schedule of a small graph."""

MOST_OPS = 200

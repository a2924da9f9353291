"""Scores: the blend, the signals and their weights, and the query formats."""

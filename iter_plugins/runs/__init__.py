"""Logs, run files, questions and their metrics, for training, evaluation and reports."""

"""Passages, filters, errors and limits."""

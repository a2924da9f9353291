"""Logged runs as one HTML page."""

"""File names that more than one layer needs."""

DATABASE = "passages.sqlite"
"""A folder that holds this is an index."""

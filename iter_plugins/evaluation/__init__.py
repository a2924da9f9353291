"""Measuring retrievers, on recorded searches and in an agent, and the files that this reads."""

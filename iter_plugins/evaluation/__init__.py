"""Measuring retrievers: on recorded searches, and in an agent."""

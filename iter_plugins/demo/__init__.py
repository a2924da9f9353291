"""A small invented corpus and a scripted agent, for the demo and the examples."""

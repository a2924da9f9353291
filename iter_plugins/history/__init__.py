"""A run as plain data, and how it is rebuilt from an agent's transcript."""

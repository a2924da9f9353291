"""Reading files and records, and splitting them into passages."""

"""The index: SQLite holds everything, and FAISS and Tantivy are derived from it."""

"""The backend for a folder on a local disk: SQLite, Tantivy and FAISS."""

"""Size limits. docs/limits.md lists them for users."""

MAX_K = 1_000
MAX_QUERY_CHARS = 20_000
MAX_QUERIES_PER_CALL = 20
MAX_QUESTION_CHARS = 4_000
MAX_PASSAGE_CHARS = 1_000_000
MAX_ID_CHARS = 1_000
MAX_LINE_CHARS = 16_000_000
MAX_OPEN_RUNS = 20_000
"""Framework runs that a handler tracks. A half-read stream never ends its own."""
MAX_DOCUMENT_CHARS = 16_000_000
MAX_JSON_BYTES = 256_000_000

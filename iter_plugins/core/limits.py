"""Size limits. docs/limits.md lists them for users."""


class UsualK(int):
    """The default k, as a type of its own so that it can be told from a k that was chosen.

    A retriever returns that many hits, while the tools go by their budget.
    """


USUAL_K = UsualK(10)
MAX_K = 1_000
"""The most hits that a search may ask for."""
MAX_QUERY_CHARS = 20_000
MAX_QUERIES_PER_CALL = 20
MAX_QUESTION_CHARS = 4_000
"""The rest of a longer main question is ignored."""
MAX_ANSWER_CHARS = 200_000
"""The longest answer whose citations are checked."""
MAX_PASSAGE_CHARS = 1_000_000
"""The longest record that is indexed without being split."""
MAX_ID_CHARS = 1_000
MAX_LINE_CHARS = 16_000_000
"""The longest line of an input file, or field of a CSV file."""
MAX_OPEN_RUNS = 20_000
"""Framework runs that a handler tracks. A half-read stream never ends its own."""
MAX_DOCUMENT_CHARS = 16_000_000
"""The longest document that is split into chunks."""
MAX_JSON_BYTES = 256_000_000
"""The largest JSON file that is parsed whole. JSONL has no limit."""
MAX_UNPACKED_BYTES = 512_000_000
"""The largest PDF, or Office file once unpacked."""
MAX_FILTER_DEPTH = 64
"""How many levels of `$and`, `$or` and `$nor` a filter may nest."""
MAX_FILTER_VALUES = 500_000
"""The most values in one `$in` or `$nin`."""
MAX_LOG_LINE_CHARS = 512_000_000
MAX_REQUEST_BYTES = 256_000
"""The largest request to the MCP server."""
MAX_REPLY_CHARS = 100_000
"""The rest of a longer reply of the MCP server is cut."""
MAX_OPEN_HANDLES = 10_000
"""The MCP server's open handles for each token. Further searches have no history."""
MAX_CALLS_A_HANDLE = 300
"""The most calls that an MCP client may make with one handle."""

MAX_CLAUSES = 20
"""The most conditions in a tool call's `where`."""
MAX_CLAUSE_CHARS = 2_000
MAX_IDS_PER_CALL = 50
"""The most ids in one call of `get_document`."""
MAX_PATTERN_CHARS = 2_000
MAX_PATTERN_SECONDS = 1.5
"""The processor time that a pattern of `find` may take. A large index allows more."""

"""An index on an OpenSearch cluster. docs/architecture.md describes how it is kept whole."""

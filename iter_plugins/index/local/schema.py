"""The database's tables, version by version."""

from __future__ import annotations

import json

from iter_plugins.core.filters import tenant_of

INDEX_VERSION = 4
"""The format that this release writes, and the newest that it reads."""
VERSION_1 = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA user_version = 1;
CREATE TABLE info (key TEXT PRIMARY KEY, value);
CREATE TABLE passages (
    row INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    document TEXT,
    origin TEXT,
    digest TEXT NOT NULL,
    metadata TEXT NOT NULL,
    title TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX by_digest ON passages (digest);
CREATE INDEX by_document ON passages (document) WHERE document IS NOT NULL;
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE fields (
    field TEXT, value, row INTEGER, PRIMARY KEY (field, value, row)
) WITHOUT ROWID;
CREATE TABLE removals (number INTEGER PRIMARY KEY, row INTEGER NOT NULL);
"""
"""The first tables. A new index starts with them and is upgraded, so old and new are alike."""
TO_VERSION_2 = (
    "ALTER TABLE passages ADD COLUMN part TEXT",
    """UPDATE passages SET part = json_object(
        'start', CAST(substr(metadata, instr(metadata, '"start_index": ') + 15) AS INTEGER),
        'added', json_array('document_id', 'start_index')
    ) WHERE document IS NOT NULL AND NOT json_valid(metadata)""",  # Python's JSON allows NaN
    """UPDATE passages SET part = json_object(
        'start', json_extract(metadata, '$.start_index'),
        'added', json_array('document_id', 'start_index')
    ) WHERE document IS NOT NULL AND part IS NULL""",
    "CREATE TABLE terms (row INTEGER PRIMARY KEY, terms BLOB NOT NULL)",
    "CREATE TABLE names (row INTEGER PRIMARY KEY, names BLOB NOT NULL)",
    "INSERT INTO info VALUES ('term_count', 0)",
    "PRAGMA user_version = 2",
)
"""Adds the pieces' positions, the terms and the names. It is applied on opening."""
TO_VERSION_3 = (
    "CREATE TABLE notes (origin, path, cause, is_partial, tenant)",
    "PRAGMA user_version = 3",
)
"""Adds the notes of imports. From version 2 on, only a write upgrades."""
TO_VERSION_4 = (
    "ALTER TABLE passages ADD COLUMN given_id TEXT",
    "CREATE INDEX by_origin ON passages (origin) WHERE origin IS NOT NULL",
    "CREATE INDEX by_owner ON passages (coalesce(document, id))",
    "CREATE TABLE unencoded (row INTEGER PRIMARY KEY)",
    "INSERT INTO info VALUES ('unencoded', 0)",
    "CREATE TABLE files (origin, tenant, path, stamp, tags, PRIMARY KEY (origin, tenant))",
    "PRAGMA user_version = 4",
)
"""Adds the given ids, the rows that await their vectors, and the imported files."""


def given_id_in_version_3(stored_id: str, metadata: str, tenant_field: str | None) -> str | None:
    """Return a stored id without its tenant's suffix, or None if it has no such suffix.

    Before version 4, the id that a record came with was not stored.
    """
    ending = f"~{'+'.join(tenant_of(json.loads(metadata), tenant_field))}"
    given = stored_id
    while tenant_field and given.endswith(ending):
        given = given.removesuffix(ending)
    return None if given == stored_id else given

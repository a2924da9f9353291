"""FAISS and Tantivy trust their files, so damage has to be found before they open them."""

from __future__ import annotations

import zlib
from pathlib import Path


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc

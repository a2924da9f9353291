"""Between LangChain's documents and our passages."""

from __future__ import annotations

from langchain_core.documents import Document

from iter_plugins.core.passages import EXTRAS_KEY, Hit, Passage


def passage_of(document: Document) -> Passage:
    title = document.metadata.get("title")
    return Passage(
        id=document.id or "",
        title=title if isinstance(title, str) else "",
        text=document.page_content,
        metadata=document.metadata,
    )


def document_of(hit: Hit, untouched: bool = False) -> Document:
    """A wrapped store's own object, which gets our id if it has none."""
    if isinstance(theirs := hit.original, Document):
        return theirs if theirs.id or untouched else theirs.model_copy(update={"id": hit.id})
    ours = {"score": hit.score} | ({"title": hit.title} if hit.title else {})
    own = {key: value for key, value in hit.metadata.items() if key != EXTRAS_KEY}
    return Document(hit.text, id=hit.id, metadata=ours | own)

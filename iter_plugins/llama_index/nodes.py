"""Between LlamaIndex's nodes and filters and ours."""

from __future__ import annotations

from typing import Any

from llama_index.core.schema import (
    BaseNode,
    NodeRelationship,
    NodeWithScore,
    RelatedNodeInfo,
    TextNode,
)
from llama_index.core.vector_stores.types import MetadataFilters

from iter_plugins.core.errors import check_choice
from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.passages import DOCUMENT_KEY, EXTRAS_KEY, START_KEY, Hit, Passage
from iter_plugins.core.places import NODE_KEY

_NOT_FOR_MODELS = ("links", DOCUMENT_KEY, START_KEY)
_OPERATORS = {"==": "$eq", "!=": "$ne", ">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_OPERATORS |= {"in": "$in", "nin": "$nin", "any": "$in", "contains": "$eq", "all": "$eq"}
_CONDITIONS = {"and": "$and", "or": "$or", "not": "$nor"}


def has_own_id(node: BaseNode) -> bool:
    """LlamaIndex makes up a new random id for each node that is given none."""
    return "id_" in node.model_fields_set


def passage_of(node: BaseNode) -> Passage:
    stored = {"source": node.ref_doc_id, "hidden": node.excluded_llm_metadata_keys}
    title = node.metadata.get("title")
    # As in LlamaIndex's own index, metadata is searched too unless the node excludes it.
    unsearched = [*node.excluded_embed_metadata_keys, "title"]
    related = node.model_dump(mode="json", include={"relationships"})["relationships"]
    related.pop(NodeRelationship.SOURCE.value, None)
    extras = {
        "context": "\n".join(f"{k}: {v}" for k, v in node.metadata.items() if k not in unsearched),
        "unsearched": node.excluded_embed_metadata_keys,
        "related": related,
    }
    ours = {NODE_KEY: _filled(stored), EXTRAS_KEY: _filled(extras)}
    return Passage(
        id=node.node_id if has_own_id(node) or related else "",
        title=title if isinstance(title, str) else "",
        text=node.get_content(),
        metadata=node.metadata | _filled(ours),
    )


class RankedNode(NodeWithScore):
    """From a wrapped retriever. `score` is the store's own, so that cutoffs keep their meaning."""

    iter_score: float = 0.0
    """The one by which we ordered the nodes."""


def node_of(hit: Hit, untouched: bool = False) -> NodeWithScore:
    found = NodeWithScore(node=hit.original) if isinstance(hit.original, BaseNode) else hit.original
    if isinstance(found, NodeWithScore):
        if untouched or type(found) is not NodeWithScore:
            return found
        is_known = has_own_id(found.node) or found.node.relationships
        theirs = found.node if is_known else found.node.model_copy(update={"id_": hit.id})
        return RankedNode(node=theirs, score=found.score, iter_score=hit.score)
    metadata: dict[str, Any] = ({"title": hit.title} if hit.title else {}) | hit.metadata
    stored, extras = metadata.pop(NODE_KEY, {}), metadata.pop(EXTRAS_KEY, {})
    bookkeeping = [key for key in (hit.part.added if hit.part else ()) if key in _NOT_FOR_MODELS]
    if hit.full_text:
        metadata["raw_content"] = hit.full_text
        bookkeeping.append("raw_content")
    node = TextNode(
        id_=hit.id,
        text=hit.text,
        metadata=metadata,
        relationships=extras.get("related", {}),
        excluded_llm_metadata_keys=stored.get("hidden", []) + bookkeeping,
        excluded_embed_metadata_keys=extras.get("unsearched", []) + bookkeeping,
    )
    source = stored.get("source") or hit.document_id
    node.relationships[NodeRelationship.SOURCE] = RelatedNodeInfo(node_id=str(source))
    return NodeWithScore(node=node, score=hit.score)


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def filter_of(filters: MetadataFilters | FilterSpec) -> FilterSpec:
    if not isinstance(filters, MetadataFilters):
        return filters
    parts: list[Any] = []
    for one in filters.filters:
        if isinstance(one, MetadataFilters):
            parts.append(filter_of(one) or {})
            continue
        check_choice("filter operator", one.operator.value, _OPERATORS)
        values: Any = one.value if one.operator.value == "all" else [one.value]
        parts.append({"$and": [{one.key: {_OPERATORS[one.operator.value]: v}} for v in values]})
    return {_CONDITIONS[filters.condition or "and"]: parts} if parts else None

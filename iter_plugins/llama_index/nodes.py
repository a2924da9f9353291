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
"""The metadata that splitting adds, and that neither an LLM nor an embedding model is shown."""
_OPERATORS = {
    "==": "$eq",
    "!=": "$ne",
    ">": "$gt",
    ">=": "$gte",
    "<": "$lt",
    "<=": "$lte",
    "in": "$in",
    "nin": "$nin",
    "any": "$in",
    "contains": "$eq",
    "all": "$eq",
}
"""Our operator for each of LlamaIndex's `FilterOperator` values that is supported."""
_CONDITIONS = {"and": "$and", "or": "$or", "not": "$nor"}
"""Our operator for each of LlamaIndex's `FilterCondition` values."""


def has_own_id(node: BaseNode) -> bool:
    """Return whether the node was given an id. LlamaIndex makes up a random one otherwise."""
    return "id_" in node.model_fields_set


def passage_of(node: BaseNode) -> Passage:
    """Return the node as a passage, whose metadata keeps what is needed to rebuild the node.

    Its id is empty if the node was given none, and is related to no node but its source.
    """
    stored = {"source": node.ref_doc_id, "hidden": node.excluded_llm_metadata_keys}
    title = node.metadata.get("title")
    # As in LlamaIndex's own index, metadata is searched too unless the node excludes it.
    unsearched = [*node.excluded_embed_metadata_keys, "title"]
    related = node.model_dump(mode="json", include={"relationships"})["relationships"]
    related.pop(NodeRelationship.SOURCE.value, None)
    searched = [f"{key}: {value}" for key, value in node.metadata.items() if key not in unsearched]
    extras = {
        "context": "\n".join(searched),
        "unsearched": node.excluded_embed_metadata_keys,
        "related": related,
    }
    ours = {NODE_KEY: _without_empty(stored), EXTRAS_KEY: _without_empty(extras)}
    return Passage(
        id=node.node_id if has_own_id(node) or related else "",
        title=title if isinstance(title, str) else "",
        text=node.get_content(),
        metadata=node.metadata | _without_empty(ours),
    )


class RankedNode(NodeWithScore):
    """A wrapped retriever's node. `score` is the store's own, so cutoffs keep their meaning."""

    iter_score: float = 0.0
    """The score by which we ordered the nodes."""


def node_of(hit: Hit, untouched: bool = False) -> NodeWithScore:
    """Return the hit as a LlamaIndex node with its score.

    A wrapped store's own node is kept, and gets our score beside its own, and our id if it has
    neither id nor relationships. With `untouched`, or in a subclass of `NodeWithScore`, it does
    not.
    """
    found = NodeWithScore(node=hit.original) if isinstance(hit.original, BaseNode) else hit.original
    if not isinstance(found, NodeWithScore):
        return NodeWithScore(node=_text_node_of(hit), score=hit.score)
    if untouched or type(found) is not NodeWithScore:
        return found
    is_known = has_own_id(found.node) or found.node.relationships
    node = found.node if is_known else found.node.model_copy(update={"id_": hit.id})
    return RankedNode(node=node, score=found.score, iter_score=hit.score)


def _text_node_of(hit: Hit) -> TextNode:
    """Return a new node for the hit, with all that `passage_of` kept of the original."""
    metadata: dict[str, Any] = {"title": hit.title} if hit.title else {}
    metadata |= hit.metadata
    stored = metadata.pop(NODE_KEY, {})
    extras = metadata.pop(EXTRAS_KEY, {})
    added_keys = hit.part.added if hit.part else ()
    bookkeeping = [key for key in added_keys if key in _NOT_FOR_MODELS]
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
    return node


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def filter_of(filters: MetadataFilters | FilterSpec) -> FilterSpec:
    """Return LlamaIndex's `MetadataFilters` as a filter of ours. Any other is returned as it is.

    Empty `MetadataFilters` give None, and an operator that we lack raises an error.
    """
    if not isinstance(filters, MetadataFilters):
        return filters
    parts: list[Any] = []
    for part in filters.filters:
        if isinstance(part, MetadataFilters):
            parts.append(filter_of(part) or {})
            continue
        operator = part.operator.value
        check_choice("filter operator", operator, _OPERATORS)
        values: Any = part.value if operator == "all" else [part.value]
        parts.append({"$and": [{part.key: {_OPERATORS[operator]: value}} for value in values]})
    return {_CONDITIONS[filters.condition or "and"]: parts} if parts else None

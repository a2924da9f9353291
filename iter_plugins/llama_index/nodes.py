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
from iter_plugins.core.passages import DOCUMENT_KEY, Hit, Passage

_NODE_KEY = "_llama_index"
"""The metadata field that keeps what a node has beyond its text and metadata."""
_OPERATORS = {"==": "$eq", "!=": "$ne", ">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_OPERATORS |= {"in": "$in", "nin": "$nin", "any": "$in", "contains": "$eq", "all": "$eq"}
_CONDITIONS = {"and": "$and", "or": "$or", "not": "$nor"}


def has_own_id(node: BaseNode) -> bool:
    """LlamaIndex makes up a new random id for each node that is given none."""
    return "id_" in node.model_fields_set


def passage_of(node: BaseNode) -> Passage:
    extras = {"source": node.ref_doc_id, "hidden": node.excluded_llm_metadata_keys}
    extras = {key: value for key, value in extras.items() if value}
    title = node.metadata.get("title")
    return Passage(
        id=node.node_id if has_own_id(node) else "",
        title=title if isinstance(title, str) else "",
        text=node.get_content(),
        metadata=node.metadata | ({_NODE_KEY: extras} if extras else {}),
    )


def node_of(hit: Hit) -> NodeWithScore:
    if isinstance(hit.original, BaseNode):
        return NodeWithScore(node=hit.original.model_copy(update={"id_": hit.id}), score=hit.score)
    metadata: dict[str, Any] = ({"title": hit.title} if hit.title else {}) | hit.metadata
    extras = metadata.pop(_NODE_KEY, {})
    node = TextNode(id_=hit.id, text=hit.text, metadata=metadata)
    node.excluded_llm_metadata_keys = extras.get("hidden", [])
    source = extras.get("source") or metadata.get(DOCUMENT_KEY) or hit.id
    node.relationships[NodeRelationship.SOURCE] = RelatedNodeInfo(node_id=str(source))
    return NodeWithScore(node=node, score=hit.score)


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

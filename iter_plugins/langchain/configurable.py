"""`configurable_fields` for a retriever that cannot be rebuilt from its fields."""

from __future__ import annotations

from typing import Any

from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config
from langchain_core.runnables.configurable import RunnableConfigurableFields
from langchain_core.runnables.utils import ConfigurableField, ConfigurableFieldSingleOption


class ConfigurableCopies(RunnableConfigurableFields[str, list[Document]]):
    """LangChain calls the constructor again for each run; this copies, and so keeps the history."""

    def _prepare(
        self, config: RunnableConfig | None = None
    ) -> tuple[Runnable[str, list[Document]], RunnableConfig]:
        full = ensure_config(config)
        given, changes = full["configurable"], dict[str, Any]()
        for name, spec in self.fields.items():
            if isinstance(spec, ConfigurableField):
                changes |= {name: given[spec.id]} if spec.id in given else {}
            elif isinstance(spec, ConfigurableFieldSingleOption):
                changes[name] = spec.options[given.get(spec.id) or spec.default]
            else:
                changes[name] = [spec.options[one] for one in given.get(spec.id, spec.default)]
        return self.default.model_copy(update=changes), full

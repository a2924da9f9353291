"""The agent's tools: their schemas and their text, once for every framework."""

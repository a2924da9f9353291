"""The agent's two tools: their schemas and their text, once for every framework."""

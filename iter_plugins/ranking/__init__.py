"""One search: plan, fetch, score and select."""

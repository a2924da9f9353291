"""One search, from its filter and its plan to its hits."""

"""Where candidates come from: our index, a wrapped store, or the user's own class."""

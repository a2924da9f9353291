"""The `iter-plugins` command: thin wrappers over the library."""

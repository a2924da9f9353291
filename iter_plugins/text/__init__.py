"""Words, markup, tokens and mentions."""

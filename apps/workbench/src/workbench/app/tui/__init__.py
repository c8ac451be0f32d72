"""The terminal interface. A `Session` holds the state, and the panes draw it."""

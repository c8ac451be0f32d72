"""What there is to say about a build, as data and tables that the CLI and the TUI share."""

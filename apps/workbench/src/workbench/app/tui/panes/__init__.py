"""The three panes. Each reads the session, and writes its selection there."""

"""Times Workbench builds on a target and runs them from their stored bytes."""

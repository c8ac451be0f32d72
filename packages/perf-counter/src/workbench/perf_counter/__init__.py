"""FLOP and byte counters, rooflines and diffs for torch code and Workbench builds."""

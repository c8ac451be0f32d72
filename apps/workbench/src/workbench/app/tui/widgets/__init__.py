"""The parts that panes are made of. Each draws only the lines that are visible."""

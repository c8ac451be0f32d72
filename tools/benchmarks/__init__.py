"""Speed, memory and accuracy figures. `python -m tools.benchmarks [NAME...]` prints them."""

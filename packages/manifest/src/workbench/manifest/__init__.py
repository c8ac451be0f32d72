"""What each accelerator op means and the least it can cost."""

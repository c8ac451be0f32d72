"""The entries, one module to a family. Every `Entry` that a module here holds is listed."""

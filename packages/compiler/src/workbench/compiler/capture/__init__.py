"""Capture: the model's own code, traced on the meta device, becomes a graph.

`graphs` is the way in. It serves traces from the disk cache, and imports the rest of this
package, and with it torch and transformers, only on a miss.
"""

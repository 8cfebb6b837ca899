"""Keep the outputs of a model's frozen first layers for each sample.

cache.py finds the frozen layers as they are called, and state.py and contents.py notice any change in them. calls.py
puts their work off, so that layers which feed each other form a chain. When something reads an output, chains.py looks
it up in store.py, under the keys that samples.py makes of the chain's inputs.
"""

from trainperf.techniques.cache_frozen.cache import cache_frozen

__all__ = ["cache_frozen"]

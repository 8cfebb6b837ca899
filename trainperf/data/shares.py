from trainperf.data.batching import Share

__all__ = ["Share"]

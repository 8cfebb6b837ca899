from trainperf.data.batching import Span, experiment_spans, micro_spans

__all__ = ["Span", "experiment_spans", "micro_spans"]

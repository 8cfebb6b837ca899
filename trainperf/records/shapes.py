"""The shapes of a run's model and batches. They identify a workload even where its command does not."""

from dataclasses import dataclass, field

from trainperf.records.serialization import Record


@dataclass(kw_only=True)
class Shapes(Record):
    # A digest of the parameters' shapes. Sharding, layout, precision and quantization leave it unchanged.
    model: str
    parameters: int
    trainable: int
    # The smallest and the largest shape of each tensor over the first `batches` batches.
    # Both are empty if the batches did not all hold the same number of tensors.
    smallest: list[list[int]] = field(default_factory=list)
    largest: list[list[int]] = field(default_factory=list)
    batches: int = 0

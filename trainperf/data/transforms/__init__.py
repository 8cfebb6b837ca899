"""An input pipeline as typed operations, and the back ends that carry them out."""

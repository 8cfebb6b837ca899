"""Image folders and arrays, and the two back ends that load them."""

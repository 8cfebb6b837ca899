"""From results to conclusions. Nothing here starts a process or opens a store."""

"""From results to conclusions."""

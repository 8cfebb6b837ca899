"""What a rank can do with a workload."""

"""Changes to users' own DataLoaders."""

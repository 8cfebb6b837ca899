"""One plain function for each technique. Each changes its target in place and returns the way back."""

"""`trainperf tune`: its course, the candidates that it races, fitting the memory, and the quality check."""

"""Start, watch and race the processes of trials."""

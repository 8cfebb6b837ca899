"""`trim_padding`: give each step its batch without the columns that are padding in every row."""

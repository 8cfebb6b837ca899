"""A warm process that times settings for `tune` and `diagnose`. Start reading at server.py."""

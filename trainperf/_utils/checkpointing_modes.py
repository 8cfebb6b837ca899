"""The pattern of counts in a value of `checkpointing`."""

import re

_COUNTS = re.compile(r"(\d{1,5})full\+(\d{1,5})ops")

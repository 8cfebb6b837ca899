"""Apply settings to a Lightning Trainer, and measure its fit."""

from trainperf._utils.versions import require

require("lightning")

"""Apply settings to a Lightning Trainer, and measure its fit."""

"""Ready-made trainings. Each has a `build` function; its model, LightningModule and data can also be imported."""

"""What to train. Each recipe has a `build` function, and its model, module and data can be imported apart."""

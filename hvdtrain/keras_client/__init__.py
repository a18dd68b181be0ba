"""A script's side of the loop: Keras's data, step, metrics and callbacks. Start reading at `hooks.py`."""

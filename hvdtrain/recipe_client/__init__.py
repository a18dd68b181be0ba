"""The commands' side of the loop: a recipe's data, step and evaluation. Start reading at `client.py`."""

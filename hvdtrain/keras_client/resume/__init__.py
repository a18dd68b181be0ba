"""Running a script again. It starts from the top, and skips the training that its run folder holds.

That is safe only if it knows which fit is which (`identity.py`, `ledger.py`), and brings back all that the
skipped training had done: the variables (`variables.py`), what the callbacks remember (`callback_state.py`,
`memory.py`), and the script's own logs (`script_files.py`). `progress.py` puts those into a checkpoint.
"""

"""Under `hvdtrain run`, rank 0 reads the script's data for all ranks, and decides what is in each batch.

By default it builds the whole batch, and sends each worker its rows. These modules reduce that work where
they can: `decoding.py` has every rank decode its own rows of a tf.data pipeline, `py_datasets.py` has the
ranks build a PyDataset's batches in turn, and `arrays.py` keeps a large array from being copied.
"""

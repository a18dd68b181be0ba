"""Progress, metric files, TensorBoard and timelines, made from the records that training emits."""

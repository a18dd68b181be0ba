import gzip

import pytest

from hvdtrain.errors import InputError
from tests.data import samples
from tests.data.samples import opened, write_shard


def test_shards_may_lie_in_subfolders_and_labels_may_be_large(tmp_path):
    images = [bytes([n]) * length for n, length in enumerate((1, 127, 128, 70_000))]
    write_shard(
        tmp_path / "train/train-00000-of-00001", [(1000 - n, im, f"n{n}") for n, im in enumerate(images)]
    )
    write_shard(tmp_path / "validation/validation-00000-of-00001", [(1, b"x", "")])
    data = opened(tmp_path)
    assert [data.train.store.read(row) for row in range(4)] == images
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([999, 998, 997, 996], [0])
    assert (len(data.classes), data.classes[-1]) == (1000, "n0")


def test_labels_from_zero_stay_as_they_are(tmp_path):
    for name in ("train.tfrecord", "val.tfrecord"):
        write_shard(tmp_path / name, [(0, b"x", "a"), (1, b"y", "b")])
    assert opened(tmp_path).val.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("record", "message"), [(b"\xff" * 9, "is not a tf.train.Example"), (b"", "lacks image/")]
)
def test_a_record_of_another_kind_is_named(tmp_path, record, message):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(tmp_path / "train.tfrecord")) as writer:
        writer.write(record)
    with pytest.raises(InputError, match=f"record 1: it {message}"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-2], "record 7: the file ends inside it"),
        (lambda data: data + b"\0\0\0", "record 8: the file ends inside it"),
        (lambda data: data[:12] + b"\xff" * 20 + data[32:], "record 1: it fails its checksum"),
        (gzip.compress, "record 1: .* not compressed"),
    ],
)
def test_a_damaged_shard_is_named_with_its_record(tmp_path, damage, message):
    shard = samples.as_tfrecords(tmp_path) / "validation-00000-of-00001"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(InputError, match=f"validation-00000-of-00001, {message}"):
        opened(tmp_path)


@pytest.mark.parametrize("label", [-1, 0, 4])
def test_a_bad_label_is_named(tmp_path, label):
    write_shard(samples.as_tfrecords(tmp_path) / "validation-00000-of-00001", [(label, b"x", "")])
    with pytest.raises(InputError, match=f"record 1: the label {label} is not from 1 to 3"):
        opened(tmp_path)

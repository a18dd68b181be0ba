"""The layouts that people download are read whole, and nothing is dropped, leaked or mislabelled."""

import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest

from hvdtrain.data import cache
from hvdtrain.data.subsets import numbered_as
from hvdtrain.errors import InputError
from tests.data.samples import encoded, listing, opened, picture, write, write_idx, write_shard

NAMES = ("mole", "scar", "wart")


@pytest.fixture(params=["clean", "semicolons", "upper case and CRLF"])
def table(request):
    """Writes rows as some program would save them."""

    def save(path, header, rows):
        delimiter, end = (
            ";" if request.param == "semicolons" else ",",
            "\r\n" if "CRLF" in request.param else "\n",
        )
        header = [each if each in NAMES or "CRLF" not in request.param else each.upper() for each in header]
        return write(path, "".join(delimiter.join(map(str, row)) + end for row in [header, *rows]))

    return save


def images(folder, numbers):
    for number in numbers:
        write(folder / f"i{number}.png", "x")


def counts(data):
    return data.classes, *(np.bincount(each.labels).tolist() for each in (data.train, data.val))


def test_a_table_under_its_own_name_with_the_images_in_parts(tmp_path, table):
    images(tmp_path / "skin_part_1", range(6))
    images(tmp_path / "skin_part_2", range(6, 12))
    table(
        tmp_path / "skin.csv",
        ["lesion_id", "image_id", "dx", "age"],
        [(f"L{n}", f"i{n}", NAMES[n % 3], 30) for n in range(12)],
    )
    table(tmp_path / "pixels.csv", ["pixel0", "pixel1", "label"], [(3, 4, 5)])
    assert counts(opened(tmp_path, label_column="dx", val_split=0.25)) == (NAMES, [3] * 3, [1] * 3)
    with pytest.raises(InputError, match=r"skin.csv has the columns .* --label-column"):
        opened(tmp_path, val_split=0.25)


def test_one_hot_tables_inside_each_split_s_folder(tmp_path, table):
    for split, numbers in (("train", range(6)), ("valid", range(6, 9))):
        images(tmp_path / split, numbers)
        table(
            tmp_path / split / "_classes.csv",
            ["filename", *NAMES],
            [(f"i{n}.png", *np.eye(3, dtype=int)[n % 3]) for n in numbers],
        )
    assert counts(opened(tmp_path)) == (NAMES, [2] * 3, [1] * 3)
    table(tmp_path / "valid/_classes.csv", ["filename", *NAMES], [("i6.png", 1, 0, 0), ("i7.png", 1, 1, 0)])
    with pytest.raises(InputError, match=r"line 3: .*Multi-label"):
        opened(tmp_path)


def test_a_column_of_splits_is_kept(tmp_path, table):
    images(tmp_path / "images", range(12))
    rows = [(f"i{n}", NAMES[n % 3], ["train", "Train", "val", "test"][n // 3]) for n in range(12)]
    table(tmp_path / "labels.csv", ["image", "label", "split"], rows)
    assert [name for name, _ in listing(opened(tmp_path).val, tmp_path)] == [
        f"images/i{n}.png" for n in (6, 7, 8)
    ]
    assert len(opened(tmp_path).train) == 6 and counts(opened(tmp_path, val_split=0.5))[1:] == (
        [1] * 3,
        [1] * 3,
    )
    table(tmp_path / "labels.csv", ["image", "label", "split"], [*rows, ("i0", "mole", "spare")])
    with pytest.raises(InputError, match="line 14: the split is 'spare'"):
        opened(tmp_path)


def test_an_image_in_two_splits_is_refused(tmp_path, table):
    images(tmp_path / "images", range(6))
    table(tmp_path / "train.csv", ["image", "label"], [(f"i{n}", NAMES[n % 3]) for n in range(5)])
    table(tmp_path / "val.csv", ["image", "label"], [("i5", "wart"), ("i4", "scar")])
    with pytest.raises(
        InputError, match=r"val.csv, line 3: images/i4.png is a training image too, on line 6"
    ):
        opened(tmp_path)


def test_an_image_in_two_map_files_is_refused(tmp_path):
    images(tmp_path / "images", range(6))
    write(tmp_path / "train_map.txt", "".join(f".../images/i{n}.png\t{n % 2}\n" for n in range(5)))
    write(tmp_path / "val_map.txt", "images/i5.png\t1\nimages\\i2.png\t0\n")
    with pytest.raises(InputError, match=r"val_map.txt, line 2: images/i2.png is a training image too"):
        opened(tmp_path)


def test_labels_that_differ_in_case_are_one_class_and_such_folders_are_refused(tmp_path):
    images(tmp_path / "table/images", range(6))
    write(tmp_path / "table/train.csv", "id,label\ni0,cat\ni1,Cat\ni2,a\ni3,A\n")
    write(tmp_path / "table/val.csv", "id,label\ni4,CAT\n")
    assert counts(opened(tmp_path / "table")) == (("A", "a", "cat"), [1, 1, 2], [0, 0, 1])
    for name in ("cat", "Cat", "dog"):
        images(tmp_path / "folders" / name, range(2))
    with pytest.raises(InputError, match="the folders 'Cat' and 'cat'"):
        opened(tmp_path / "folders", val_split=0.5)


def test_several_tags_are_refused_and_names_of_several_words_are_not(tmp_path):
    images(tmp_path / "train", range(16))
    tags = [" ".join(["clear", *(tag for bit, tag in enumerate("abcd") if n >> bit & 1)]) for n in range(16)]
    write(tmp_path / "train.csv", "id,tags\n" + "".join(f"i{n},{each}\n" for n, each in enumerate(tags)))
    with pytest.raises(InputError, match="several tags"):
        opened(tmp_path, val_split=0.5)
    names = [f"{colour} {thing}" for colour in ("red", "blue") for thing in ("car", "van", "bus", "cab")]
    write(tmp_path / "train.csv", "id,tags\n" + "".join(f"i{n},{names[n % 8]}\n" for n in range(16)))
    assert len(opened(tmp_path, val_split=0.5).classes) == 8


def test_avif_is_read_and_other_formats_are_counted(tmp_path):
    for name in ("a/1.avif", "a/2.png", "a/3.HEIC", "b/1.png", "b/2.png", "b/3.nii.gz", "b/README", "0.png"):
        write(tmp_path / name, encoded(picture(0), "AVIF" if "avif" in name else "PNG"))
    data = opened(tmp_path, val_split=0.5)
    assert [each.fault(n) for each in (data.train, data.val) for n in range(2)] == [None] * 4
    assert data.notes[0].startswith(f"2 files, such as {tmp_path}/a/3.HEIC, are left out")
    assert data.notes[1].startswith(f"1 images, such as {tmp_path}/0.png, are in no class's folder")


def test_arrays_under_other_names_and_labels_with_details(tmp_path):
    pixels, labels = np.full((6, 4, 4), 9, np.uint8), np.arange(6) % 3
    arrays = {
        "Train_Images": pixels,
        "train_labels": labels[:, None],
        "val_images": pixels[:3],
        "val_labels": labels[:3],
    }
    np.savez(tmp_path / "med.npz", **arrays, test_images=pixels[:1], test_labels=labels[:1])
    for split, count in (("train", 6), ("test", 3)):
        write_idx(tmp_path / f"q/q-{split}-images-idx3-ubyte", pixels[:count])
        details = np.c_[labels, np.arange(42).reshape(6, 7)][:count].astype(">i4").tobytes()
        write(
            tmp_path / f"q/q-{split}-labels-idx2-int.gz",
            gzip.compress(struct.pack(">3I", 0xC02, count, 8) + details),
        )
    for name in ("med.npz", "q"):
        assert counts(opened(tmp_path / name)) == (("0", "1", "2"), [2] * 3, [1] * 3)


@pytest.mark.parametrize("white", [np.nextafter(np.float32(1), np.float32(2)), np.uint8(1)])
def test_arrays_from_0_to_1_are_not_black(tmp_path, white):
    pixels, labels = np.eye(4, dtype=white.dtype)[None].repeat(2, 0), np.arange(2)
    np.savez(tmp_path / "all.npz", x_train=pixels * white, y_train=labels, x_test=pixels, y_test=labels)
    data = opened(tmp_path / "all.npz")
    assert np.unique(data.train.pixels(0)).tolist() == np.unique(data.val.pixels(0)).tolist() == [0, 255]


def test_shards_as_tfds_writes_them(tmp_path):
    import tensorflow as tf

    for split, count in (("train", 6), ("test", 3)):
        with tf.io.TFRecordWriter(str(tmp_path / f"toy-{split}.tfrecord-00000-of-00001")) as writer:
            for n in range(count):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(encoded(picture([count, n])))
                example.features.feature["label"].int64_list.value.append(n % 3)
                writer.write(example.SerializeToString())
    assert counts(data := opened(tmp_path)) == (("0", "1", "2"), [2] * 3, [1] * 3) and not data.val.fault(2)


def test_any_flipped_bit_and_a_missing_shard_are_refused(tmp_path):
    write_shard(path := tmp_path / "train-00000-of-00001", [(1 + n % 2, b"image", "") for n in range(4)])
    good = path.read_bytes()
    for place in range(12, len(good) // 4):
        path.write_bytes(good[:place] + bytes([good[place] ^ 2]) + good[place + 1 :])
        with pytest.raises(InputError, match="record 1: it fails its checksum"):
            opened(tmp_path, val_split=0.5)
    path.rename(tmp_path / "train-00000-of-00008").write_bytes(good)
    with pytest.raises(InputError, match="only 1 of 8 train shards"):
        opened(tmp_path, val_split=0.5)


@pytest.mark.parametrize("top", ["", "train/"])
def test_a_table_that_contradicts_the_folders_is_never_passed_over(tmp_path, table, top):
    for site, numbers in (("north", range(6)), ("south", range(6, 12))):
        images(tmp_path / f"{top}{site}", numbers)
    table(tmp_path / "about.csv", ["file", "label"], [(f"i{n}.png", n // 6) for n in range(12)])
    assert opened(tmp_path, val_split=0.5).classes == ("north", "south")
    table(tmp_path / "about.csv", ["file", "label"], [(f"i{n}.png", NAMES[n % 3]) for n in range(12)])
    with pytest.raises(InputError, match=r"The folders in .* and the labels in .*about.csv sort"):
        opened(tmp_path, val_split=0.5)
    table(tmp_path / "about.csv", ["file", "dx", "age"], [(f"i{n}.png", NAMES[n % 3], n) for n in range(12)])
    assert "about.csv is not used" in opened(tmp_path, val_split=0.5).notes[0]
    assert counts(opened(tmp_path, val_split=0.5, label_column="dx")) == (NAMES, [2] * 3, [2] * 3)


@pytest.mark.parametrize("places", [("train/part_1", "train/part_2"), ("scans", "scans")])
def test_folders_that_cannot_be_classes_leave_it_to_the_table(tmp_path, table, places):
    for place, numbers in zip(places, (range(3), range(3, 6)), strict=True):
        images(tmp_path / place, numbers)
    table(tmp_path / "train.csv", ["id", "label"], [(f"i{n}", NAMES[n % 3]) for n in range(6)])
    assert counts(opened(tmp_path, val_split=0.5)) == (NAMES, [1] * 3, [1] * 3)


def test_a_column_of_splits_beside_class_folders_is_kept(tmp_path, table):
    rows = [(f"{NAMES[n % 3]}/i{n}.png", NAMES[n % 3], "train" if n < 6 else "test") for n in range(9)]
    for name, *_ in rows:
        write(tmp_path / name, "x")
    table(tmp_path / "about.csv", ["file", "label", "split"], rows)
    assert counts(opened(tmp_path)) == (NAMES, [2] * 3, [1] * 3)


def held_out_alone(root, layout):
    """Three images, of a mole, a wart and a wart, with no training set."""
    names, labels = ["Mole", "Wart", "Wart"], [0, 2, 2]
    for n, name in enumerate(names):
        write(root / {"folders": f"test/{name}", "table": "test"}.get(layout, "all") / f"i{n}.png", "x")
    if layout == "table":
        write(root / "test.csv", "id,label\n" + "".join(f"i{n},{name}\n" for n, name in enumerate(names)))
    elif layout == "map":
        write(root / "val_map.txt", "".join(f"all/i{n}.png\t{label}\n" for n, label in enumerate(labels)))
    elif layout == "shards":
        write_shard(root / "validation-00000-of-00001", [(label, b"x", NAMES[label]) for label in labels])
    elif layout == "npz":
        np.savez(root := root / "held.npz", x_test=np.full((3, 4, 4), 9, np.uint8), y_test=labels)
    elif layout == "idx":
        write_idx((root := root / "idx") / "t10k-images-idx3-ubyte", np.full((3, 4, 4), 9))
        write_idx(root / "t10k-labels-idx1-ubyte", np.array(labels))
    elif layout == "cifar":
        write(root / "test_batch.bin", b"".join(bytes([label]) + bytes(3072) for label in labels))
        write(root / "batches.meta.txt", "\n".join(NAMES))
    return root


@pytest.mark.parametrize("layout", ["folders", "table", "map", "shards", "npz", "idx", "cifar"])
def test_a_set_that_is_only_scored_needs_no_training_images(tmp_path, layout):
    data = opened(root := held_out_alone(tmp_path, layout), scoring=True)
    assert not len(data.val)
    assert numbered_as(list(NAMES), replace(data, val=data.train)).val.labels.tolist() == [0, 2, 2]
    with pytest.raises(InputError):
        opened(root, val_split=0.5)


def test_one_class_is_scored_and_an_unknown_one_is_named(tmp_path):
    images(tmp_path / "scar", range(2))
    data = opened(tmp_path, scoring=True)
    data = replace(data, val=data.train)
    assert numbered_as(list(NAMES), data).val.labels.tolist() == [1, 1]
    with pytest.raises(InputError, match="'scar' is none of the run's: cat, dog"):
        numbered_as(["cat", "dog"], data)


def test_an_array_s_hot_pixel_and_transparent_ground_leave_its_picture(tmp_path):
    grey, labels = np.random.default_rng(0).integers(256, size=(8, 16, 16), dtype=np.uint8), np.arange(8) % 2
    hot = grey / np.float32(255)
    hot[-1, 0, 0] = 40
    for pixels in (hot, np.stack([0 * grey] * 3 + [~grey], -1)):
        np.savez(tmp_path / "all.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
        np.testing.assert_array_equal(opened(tmp_path).train.pixels(0)[..., 0], grey[0])
    np.savez(tmp_path / "all.npz", x_train=grey / 100, y_train=labels)
    with pytest.raises(InputError, match=r"values from 0 to 2.55"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("is_valid", ["False", "True"]),
        ("is_test", ["F", "T"]),
        ("is_training_image", [1, 0]),
        ("group", ["Training", "PublicTest"]),
        ("official split", ["train", "dev"]),
    ],
)
def test_splits_under_other_titles_and_names(tmp_path, table, title, cells):
    images(tmp_path / "images", range(9))
    rows = [(cells[n // 6], f"i{n}", NAMES[n % 3]) for n in reversed(range(9))]
    table(tmp_path / "labels.csv", [title, "image", "dx"], rows)
    assert counts(opened(tmp_path)) == (NAMES, [2] * 3, [1] * 3)


def test_numbered_splits_are_refused_and_a_train_among_other_words_is_no_split(tmp_path, table):
    images(tmp_path / "images", range(6))
    table(
        tmp_path / "labels.csv", ["image", "label", "partition"], [(f"i{n}", n % 2, n // 4) for n in range(6)]
    )
    with pytest.raises(InputError, match="line 2: the split is '0'"):
        opened(tmp_path, val_split=0.5)
    rows = [(f"i{n}", NAMES[n % 3], ("train", "bus")[n // 3]) for n in range(6)]
    table(tmp_path / "labels.csv", ["image", "dx", "scene"], rows)
    with pytest.raises(InputError, match="line 5: the split is 'bus'"):
        opened(tmp_path, val_split=0.5)
    table(tmp_path / "labels.csv", ["image", "label", "scene"], rows)
    assert counts(opened(tmp_path, val_split=0.5)) == (NAMES, [1] * 3, [1] * 3)


@pytest.mark.parametrize("name", ["train.csv", "train_map.txt"])
def test_an_image_that_is_listed_twice_is_never_on_both_sides_of_a_val_split(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cache, "COSTLY_IMAGES", 0)
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    images(tmp_path / "images", range(8))
    write(tmp_path / name, "".join(f"images/i{n % 8}.png,{n % 2}\n" for n in (0, 0, *range(24))))
    for _ in ("indexed", "cached"):
        data = opened(tmp_path, val_split=0.5)
        both = sorted(listing(data.train, tmp_path) + listing(data.val, tmp_path))
        assert both == [(f"images/i{n}.png", n % 2) for n in range(8)]

"""No held-out image is trained on, and no training image is validated on."""

import io
from dataclasses import replace

import numpy as np
import pytest

from hvdtrain.data import cache
from hvdtrain.data.opening import remarks
from hvdtrain.errors import InputError
from tests.data import samples
from tests.data.samples import CLASSES, encoded, entries, listing, opened, picture, write

#: Twelve images, four of each class. The last of each class is held out.
NAMES = [f"{CLASSES[n // 4]}/i{n:02}" for n in range(12)]
HELD_OUT = NAMES[3::4]
TRAINED = [name for name in NAMES if name not in HELD_OUT]


def stems(examples):
    return ["/".join(examples.name(i).removesuffix(".jpg").split("/")[-2:]) for i in range(len(examples))]


def class_folders(root):
    for name in NAMES:
        write(root / f"{name}.jpg", name)
    return root


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def as_cub(root):
    class_folders(root / "images")
    write(root / "images.txt", lines(f"{n} {name}.jpg" for n, name in enumerate(NAMES, 1)))
    write(root / "train_test_split.txt", lines(f"{n} {int(x in TRAINED)}" for n, x in enumerate(NAMES, 1)))
    write(root / "image_class_labels.txt", lines(f"{n + 1} {n // 4 + 1}" for n in range(12)))
    write(root / "parts/part_locs.txt", "1 1 0.0 0.0 0\n")
    return root


def as_food(root):
    class_folders(root / "images")
    for name, rows in (("train", TRAINED), ("test", HELD_OUT), ("labels", CLASSES)):
        write(root / f"meta/{name}.txt", lines(rows))
        write(root / f"meta/{name}.json", "{}")
    return root


def as_indoor(root):
    class_folders(root / "Images")
    for name, rows in (("TrainImages", TRAINED), ("TestImages", HELD_OUT)):
        write(root / f"{name}.txt", lines(f"{row}.jpg" for row in rows))
    return root


def with_only_a_test_list(root):
    write(class_folders(root) / "test.csv", lines(["file,label", *(f"{x}.jpg,{x[:3]}" for x in HELD_OUT)]))
    return root


def with_a_column_of_splits(root):
    rows = (f"{name[4:]}.jpg;{'train' if name in TRAINED else 'test'}" for name in NAMES)
    write(class_folders(root) / "splits.csv", lines(["file;split", *rows]))
    return root


def with_a_table_of_labels(root):
    write(as_cub(root) / "labels.csv", lines(["file,label", *(f"{x}.jpg,{x[:3]}" for x in NAMES)]))
    return root


@pytest.mark.parametrize(
    ("layout", "inside"),
    [
        *((each, place) for each in (as_cub, as_food) for place in ("", "images")),
        *((each, "") for each in (as_indoor, with_only_a_test_list, with_a_column_of_splits)),
        (with_a_table_of_labels, ""),
    ],
)
def test_a_list_of_splits_is_used(tmp_path, layout, inside):
    root = layout(tmp_path) / inside
    data = opened(root)
    assert (data.classes, stems(data.train), stems(data.val)) == (CLASSES, TRAINED, HELD_OUT)
    assert data.val_is_test and data.val.labels.tolist() == [0, 1, 2]
    assert "9 for training, 3 for testing" in data.notes[-1] and "not used" not in " ".join(data.notes)
    data = opened(root, val_split=0.34)
    assert sorted(stems(data.train) + stems(data.val)) == TRAINED and not data.val_is_test


def test_with_three_lists_the_test_images_are_not_used(tmp_path):
    for name, rows in (("trainval", TRAINED), ("val", TRAINED[::3]), ("test", HELD_OUT)):
        write(class_folders(tmp_path) / f"{name}.txt", lines(rows))
    data = opened(tmp_path)
    assert stems(data.val) == TRAINED[::3] and not data.val_is_test
    assert stems(data.train) == [name for name in TRAINED if name not in TRAINED[::3]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test_list.mat": ["MATLAB"]}, r"test_list.mat: .* format cannot be read"),
        ({"split.txt": [f"{x}.jpg {n % 3}" for n, x in enumerate(NAMES)]}, "split.txt, line 1: .* not say"),
        ({"train_test_split.txt": ["1 0", "2 1"]}, "train_test_split.txt: .* do not name these images"),
        ({"train.txt": NAMES, "test.txt": HELD_OUT}, "puts ant/i03.jpg in another split"),
        ({"test1.txt": HELD_OUT, "test2.txt": TRAINED[:2]}, "test1.txt and .*test2.txt split .*--config-dir"),
    ],
)
def test_a_list_that_cannot_be_used_is_named(tmp_path, files, message):
    for name, rows in files.items():
        write(class_folders(tmp_path) / name, lines(rows))
    with pytest.raises(InputError, match=message):
        opened(tmp_path, val_split=0.3)


def test_other_files_are_not_taken_for_splits(tmp_path):
    for number in range(8):
        write(tmp_path / CLASSES[number % 2] / f"{number}.jpg", str(number))
    write(tmp_path / "train_log.csv", lines(["epoch,loss", "1,0.5", "2,0.4"]))
    for name in ("class_indices.json", "train_config.json", "latest.txt", "test.txt"):
        write(tmp_path / name, "{}")
    data = opened(tmp_path, val_split=0.25)
    assert (len(data.train), len(data.val)) == (6, 2)


def test_tables_in_a_folder_beside_the_images_are_read(tmp_path):
    for split, names in (("train", TRAINED), ("val", HELD_OUT)):
        write(tmp_path / f"labels/{split}.csv", lines(["id,label", *(f"{x[4:]},{x[:3]}" for x in names)]))
        for name in names:
            write(tmp_path / f"images/{name[4:]}.jpg", name)
    data = opened(tmp_path)
    assert listing(data.val, tmp_path) == [(f"images/i{n:02}.jpg", n // 4) for n in (3, 7, 11)]
    assert (data.classes, len(data.train), data.val_is_test) == (CLASSES, 9, False)
    (tmp_path / "labels").rename(tmp_path / "truth")
    with pytest.raises(InputError, match="--config-dir"):
        opened(tmp_path)
    assert len(opened(tmp_path, config_dir=str(tmp_path / "truth")).val) == 3


def test_copies_of_training_images_are_left_out_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "COSTLY_IMAGES", 1)
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    root, train = samples.as_folders(tmp_path / "data"), entries("train")
    clean = listing(opened(root).val, root)
    write(root / "val/ant/00-copy.jpg", train[0][2])
    write(root / "val/cat/11.jpg", train[11][2])
    for _ in ("indexed", "cached"):
        data = opened(root)
        assert (listing(data.val, root), len(data.train)) == (clean, 12)
        assert data.notes[0].startswith(f"2 of 9 validation images, such as {root}/val/ant/00-copy.jpg")
        # A run that was stored with the copies in its validation set can still be resumed.
        assert data.fingerprint == replace(data, val=data.val_with_copies, val_with_copies=None).fingerprint
    assert not opened(root, val_split=0.5).notes


def test_files_of_one_size_are_compared_in_full(tmp_path):
    def bitmap(corner):
        image = picture(0, (40, 40))
        image.putpixel((0, 0), (corner, 0, 0))
        return encoded(image, "BMP")

    for name, corner in (
        ("train/a/1", 1),
        ("train/a/2", 2),
        ("train/b/3", 3),
        ("val/a/1", 4),
        ("val/a/5", 2),
    ):
        write(tmp_path / f"{name}.bmp", bitmap(corner))
    assert listing(opened(tmp_path).val, tmp_path) == [("val/a/1.bmp", 0)]
    (tmp_path / "val/a/1.bmp").unlink()
    with pytest.raises(InputError, match=r"no validation images. 1 of 1 .* are copies .* --val-split"):
        opened(tmp_path)


def test_copies_in_a_map_file_and_in_arrays(tmp_path):
    root = samples.as_map(tmp_path / "map")
    write(root / "images" / entries("val")[0][0], entries("train")[1][2])
    assert len(opened(root).val) == 6
    images, labels = np.random.default_rng(0).integers(256, size=(8, 4, 4), dtype=np.uint8), np.arange(8) % 2
    np.savez(file := io.BytesIO(), x_train=images[:6], y_train=labels[:6], x_val=images[4:], y_val=labels[4:])
    data = opened(write(tmp_path / "all.npz", file.getvalue()))
    np.testing.assert_array_equal([data.val.pixels(i)[..., 0] for i in range(len(data.val))], images[6:])


def test_a_test_set_is_known_as_one_in_each_format(tmp_path):
    images, labels = np.random.default_rng(0).integers(256, size=(6, 4, 4), dtype=np.uint8), np.arange(6) % 2
    folders, table, *arrays = samples.in_every_layout(
        tmp_path, (images[:4], labels[:4]), (images[4:], labels[4:])
    )
    maps = samples.as_map(tmp_path / "maps")
    assert not any(opened(each).val_is_test for each in (folders, table, maps))
    for path in (folders / "val", table / "val.csv", maps / "val_map.txt"):
        path.rename(path.with_name(path.name.replace("val", "test")))
    for each in (folders, table, maps, *arrays, samples.as_cifar_binary(tmp_path / "cifar")):
        assert opened(each).val_is_test and "has a test set" in remarks(opened(each))[-1]
        assert not opened(each, val_split=0.5).val_is_test

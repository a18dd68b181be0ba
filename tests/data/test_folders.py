import shutil

import numpy as np
import pytest

from hvdtrain.data.readers.folder import Folder
from hvdtrain.errors import InputError
from tests.data import samples
from tests.data.samples import listing, opened, write


@pytest.fixture
def root(tmp_path):
    return samples.as_folders(tmp_path / "data")


@pytest.fixture
def flat(tmp_path):
    return samples.as_flat_val(tmp_path / "flat")


def test_clutter_is_ignored(root):
    clean = opened(root).fingerprint
    for place in ("", "train", "train/ant", "val", "val/cat"):
        for name in (".DS_Store", "Thumbs.db", "._00.jpg", "notes.txt", "__MACOSX/a.jpg", ".cache/a.jpg"):
            write(root / place / name, "x")
    (root / "train/aardvark").mkdir()
    (root / "train/ant/loop").symlink_to(root / "train/ant")
    assert opened(root).fingerprint == clean


def test_extensions_match_in_any_case_and_at_any_depth(root):
    write(root / "train/cat/more/é 1.JPeG", "x")
    assert listing(opened(root).train, root)[-1] == ("train/cat/more/é 1.JPeG", 2)


@pytest.mark.parametrize("name", ["test", "Validation"])
def test_labels_come_from_training_when_validation_lacks_a_class(root, name):
    shutil.rmtree(root / "val/ant")
    (root / "val").rename(root / name)
    assert opened(root).val.labels.tolist() == [1, 1, 2, 2]


def test_the_fingerprint_follows_the_data_and_not_its_path_or_times(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "elsewhere", copy_function=shutil.copy)
    assert opened(copy).fingerprint == opened(root).fingerprint
    write(copy / "train/bee/05.jpg", samples.encoded(samples.picture(99)))
    assert opened(copy).fingerprint != opened(root).fingerprint


def test_num_classes_takes_the_first(root):
    data = opened(root, num_classes=2)
    assert (data.classes, len(data.train), data.val.labels.tolist()) == (("ant", "bee"), 8, [0, 0, 0, 1, 1])


def test_val_split_holds_out_a_share_of_each_class(root):
    data = opened(root / "train", val_split=0.25)
    assert data.val.labels.tolist() == [0, 1, 2]
    assert sorted(listing(data.train, root) + listing(data.val, root)) == listing(opened(root).train, root)
    assert opened(root / "train", val_split=0.25).fingerprint == data.fingerprint
    assert opened(root / "train", val_split=0.99).train.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("place", "options", "message"),
    [
        ("nowhere", {}, "nowhere does not exist"),
        ("train", {}, "no validation images.*--val-split"),
        ("train/ant", {}, "holds no data"),
        ("train/ant/00.jpg", {}, "is a file"),
        ("", {"num_classes": 4}, "--num-classes is 4, but the data has 3"),
        ("", {"val_split": 0.01}, "leaves none for validation"),
        ("", {"val_split": 10}, "between 0 and 1"),
        ("", {"dataset": "digits"}, "takes no --data-dir"),
        ("", {"config_dir": "/no/such"}, "--config-dir /no/such does not exist"),
    ],
)
def test_refusals(root, place, options, message):
    with pytest.raises(InputError, match=message):
        opened(root / place, **options)


def test_a_validation_class_that_training_lacks_is_refused(root):
    write(root / "val/dog/1.jpg", "x")
    with pytest.raises(InputError, match="val/dog is a class that the training images lack"):
        opened(root)


@pytest.mark.parametrize(
    "text",
    [
        "cat\nant\nbee",
        "\ufeffcat\r\n\r\nant\r\nbee\r\n",
        "class\ncat\nant\nbee\n",
        "cat a pet\nant,x\nbee\ty\n",
    ],
)
def test_meta_data_orders_the_classes(root, text):
    write(root / "meta_data.txt", text)
    data = opened(root)
    assert (data.classes, data.val.labels.tolist()) == (("cat", "ant", "bee"), [1, 1, 1, 2, 2, 0, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ant\nwasp\nbee\ncat", "line 2: .* has no folder 'wasp'"),
        ("aunt\nbee\ncat", "line 1: .* has no folder 'aunt'"),
        ("ant\nbee\ncta", "line 3: .* has no folder 'cta'"),
        ("ant\nbee\nant", "line 3: the class 'ant' is also on line 1"),
    ],
)
def test_a_wrong_meta_data_line_is_named(root, text, message):
    write(root / "meta_data.txt", text)
    with pytest.raises(InputError, match=f"meta_data.txt, {message}"):
        opened(root)


def test_only_the_first_classes_of_meta_data_need_be_there(flat, caplog):
    shutil.rmtree(flat / "train/cat")
    data = opened(flat)
    assert (data.classes, data.val.labels.tolist()) == (("ant", "bee"), [0, 0, 0, 1, 1])
    assert "have no folder" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "n01,4,2\nn02,6,3\n",
        "\ufeffnumber;label\r\n4;2\r\n\r\n6.0;3.0\r\n",
        "ILSVRC2012_val_00000004.JPEG,4,2\nILSVRC2012_val_00000006.JPEG,6,3\n",
        "ILSVRC2012_val_00000004.JPEG 1\nILSVRC2012_val_00000006.JPEG 2\n",
        "file\tclass\nval/ILSVRC2012_val_00000004.JPEG\tbee\t0\nval\\ILSVRC2012_val_00000006.JPEG\tcat\t5\n",
        "ImageId,PredictionString\nILSVRC2012_val_00000004,bee 1 2\nILSVRC2012_val_00000006,cat 1 2\n",
    ],
)
def test_each_kind_of_validation_list(flat, text):
    write(flat / "val_10.txt", text)
    wanted = [("val/ILSVRC2012_val_00000004.JPEG", 1), ("val/ILSVRC2012_val_00000006.JPEG", 2)]
    assert listing(opened(flat).val, flat) == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,1\n2,0\n", "line 2: the label '0' .* from 1 to 3"),
        ("1,one\n2,1\n", "line 1: the label 'one'"),
        ("a.jpg 0\n\nb.jpg 3\n", "line 3: the label '3' .* from 0 to 2"),
        ("x,NaN,1\nx,2,1\n", "line 1: expected"),
        ("7,1,1\n2,3,\n", "line 2: it has 2 fields"),
        ("1,1\n1,2\n", "line 2: .* is also on line 1"),
        ("a.jpg\nb.jpg\n", "line 1: expected"),
    ],
)
def test_a_bad_validation_list_is_named_with_its_line(flat, text, message):
    write(flat / "val_10.txt", text)
    with pytest.raises(InputError, match=f"val_10.txt, {message}"):
        opened(flat)


def test_two_validation_lists_or_none_are_refused(flat):
    write(flat / "val_100.txt", "1,1\n")
    with pytest.raises(InputError, match=r"several lists for val/: val_10.txt, val_100.txt"):
        opened(flat)
    write(flat / "chosen/val_100.txt", "1,1\n")
    assert len(opened(flat, config_dir=str(flat / "chosen")).val) == 1
    for path in flat.glob("val_*"):
        path.unlink()
    with pytest.raises(InputError, match="no list file"):
        opened(flat)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("training_set", "test_set"),
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Data", "Validation Data"),
    ],
)
def test_splits_under_other_names_are_no_classes(root, tmp_path, train, val):
    shutil.copytree(root / "train", tmp_path / "other" / train)
    shutil.copytree(root / "val", tmp_path / "other" / val)
    data, usual = opened(tmp_path / "other"), opened(root)
    assert data.classes == usual.classes
    assert (data.train.labels.tolist(), len(data.val)) == (usual.train.labels.tolist(), len(usual.val))


def test_classes_that_only_sound_like_splits_stay_classes(tmp_path):
    for name in ("steam_train", "test_tube", "driving test", "bus"):
        write(tmp_path / name / "1.jpg", "x"), write(tmp_path / name / "2.jpg", "x")
    assert len(opened(tmp_path, val_split=0.5).classes) == 4


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (["train/all/ant", "train/all/bee"], "one class. Did you mean .*/train/all\\?"),
        (["train/train/ant", "train/train/bee", "train/test/ant"], "look like splits.* Give .*/train as"),
        (["train_images", "test_images"], "look like splits"),
        (["v1/train/ant", "v1/train/bee", "v2/train/ant"], "look like data sets. Did you mean .*/v1"),
    ],
)
def test_folders_that_cannot_be_the_classes_are_refused(tmp_path, places, message):
    for place in places:
        write(tmp_path / place / "1.jpg", "x"), write(tmp_path / place / "2.jpg", "x")
    with pytest.raises(InputError, match=message):
        opened(tmp_path, val_split=0.5)


def test_val_split_does_not_look_at_an_unlabelled_test_set(root):
    clean = opened(root, val_split=0.25).fingerprint
    write(root / "val/unknown/1.jpg", "x")
    assert opened(root, val_split=0.25).fingerprint == clean
    shutil.rmtree(root / "val")
    write(root / "test/unknown/1.jpg", "x")
    assert opened(root, val_split=0.25).fingerprint == clean
    with pytest.raises(InputError, match=r"test has no folder of a training class.*--val-split"):
        opened(root)


def test_the_devkit_s_numbers_need_the_devkit_s_order(flat):
    (flat / "meta_data.txt").unlink()
    write(flat / "val_10.txt", "n01,4,2\nn02,6,3\n")
    with pytest.raises(InputError, match="numbers the classes as ImageNet's devkit does"):
        opened(flat)


def test_a_class_cut_at_a_space_gets_a_warning(root, caplog):
    write(root / "meta_data.txt", "ant\tan insect\nbee\ncat sled\n")
    assert opened(root).classes == ("ant", "bee", "cat")
    (message,) = caplog.messages
    assert "line 3: 'cat sled' has no folder, and is taken for 'cat'" in message


def test_meta_data_is_compared_with_each_folder_once(tmp_path, monkeypatch):
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    names = [f"class {number}" for number in range(200)]
    for name in names:
        write(tmp_path / "train" / name / "1.jpg", "x"), write(tmp_path / "val" / name / "1.jpg", "x")
    write(tmp_path / "meta_data.txt", "\n".join(names))
    real = Folder.list
    monkeypatch.setattr(Folder, "list", lambda *a: (tuple(map(Name, real(*a)[0])), real(*a)[1]))
    assert len(opened(tmp_path).classes) == 200
    assert 200 <= len(compared) < 20 * 200


def test_digits_are_not_mirrored_and_split_without_overlap():
    data = opened("", data_dir=None, dataset="digits")
    assert (len(data.train), len(data.val), data.mirror) == (1437, 360, False)
    assert not set(data.train.rows) & set(data.val.rows)
    assert data.train.store.images.shape[1:] == (32, 32, 3) and data.train.store.images.max() > 250


def test_synthetic_data_takes_the_size_and_classes_asked_for():
    data = opened("", data_dir=None, dataset="synthetic", image_size=12, num_classes=3)
    assert data.train.store.images.shape[1:] == (12, 12, 3)
    assert len(data.classes) == 3 and np.unique(data.train.labels).tolist() == [0, 1, 2]

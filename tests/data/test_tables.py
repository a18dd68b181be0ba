"""Tables of images and labels: for training, and as the list of a flat val/."""

import os

import pytest

from hvdtrain.cli.main import main
from hvdtrain.data.readers import table_file
from hvdtrain.errors import InputError
from tests.data.samples import listing, opened, write

WANTED = [("train/007.png", 1), ("train/b, c.JPG", 0), ("train/é.png", 1)]


@pytest.fixture
def root(tmp_path):
    for name, _ in WANTED:
        write(tmp_path / name, "x")
    write(tmp_path / "test/t.png", "x")
    write(tmp_path / "val/007.png", "x")
    write(tmp_path / "val.csv", "id,label\n007,tabby cat\n")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        'id,label\n007,tabby cat\n"b, c",dog\né,tabby cat\n',
        '\ufeffImage ID;Label\r\n7;tabby cat\r\n;\r\n"b, c.JPG";dog\r\n\r\né.png;tabby cat;;\r\n',
        'My export,,\n\nlabel,fold,filename\ntabby cat,1,007.png\ndog,0,"b, c.JPG"\ntabby cat,2,é.png\n',
        ",file,class\n0,train/007.png,tabby cat\n1,train/b, c.JPG,dog\n2,train\\é.png,tabby cat\n",
        "note\timage\tlabel\n\t007\ttabby cat\nx\tb, c\tdog\n\té\ttabby cat\n",
        "007.png\ttabby cat\nb, c.JPG\tdog\né.png\ttabby cat",
        "007.png, tabby cat\nb, c.JPG, dog\né.png, tabby cat",
        "id,label\n007,tabby\xa0cat\nb, c,dog\ne\u0301,tabby cat\n",
        "007 tabby cat\nb, c.JPG dog\né tabby cat\n",
        "Bild;Tier\n7.0;tabby cat\nb, c;dog\nBild;Tier\nÉ;tabby cat\n",
    ],
)
def test_the_usual_savings_give_the_same_data(root, text):
    write(root / "train.csv", text)
    data = opened(root)
    assert (data.classes, listing(data.train, root)) == (("dog", "tabby cat"), WANTED)
    assert listing(data.val, root) == [("val/007.png", 1)]


def test_numbers_sort_as_numbers_and_meta_data_names_them(root):
    write(root / "val.csv", "007,10\n")
    write(root / "train.csv", "id,label\n007,10\né,9.0\n")
    assert (opened(root).classes, opened(root).val.labels.tolist()) == (("9", "10"), [1])
    write(root / "meta_data.txt", "cat\ndog\n")
    with pytest.raises(
        InputError, match=r"meta_data.txt has 2 lines, but should name 2 labels, from 9 to 10"
    ):
        opened(root)
    write(root / "train.csv", "id,label\n007,1\né,0\n")
    write(root / "val.csv", "007,1\n")
    assert (opened(root).classes, opened(root).val.labels.tolist()) == (("cat", "dog"), [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,species,breed\n007,cat,tabby\n", "has the columns 'id', 'species', 'breed'. .* --label-column"),
        ("id,label,class\n007,1,cat\n", "which one holds the label"),
        ("left,right,label\n007.png,é.png,cat\n", "which one holds the image, with --image-column"),
        ("007.png,1,0\n", "line 1: any of '1', '0' could be the label"),
        ("id,label\n007,cat\né,\n", "line 3: the label is missing"),
        ("id,label\n007,cat, tabby\n", "line 2: it has 3 fields, and the header has 2"),
        ("id,label\n007,cat\nTotal,2\n", "line 3: expected the name of an image"),
        ("id,label\ngone,1\n007,0\n", "line 2: expected the name of an image"),
        ("id,label\ngone,cat\n007,dog\n", "line 2: expected the name of an image"),
        ("id,label\n007,cat\n007.png,dog\n", "line 3: train/007.png has another label on line 2"),
        ("id,label\n007,1\né,NaN\n", "line 3: the label is NaN, which stands for a missing value"),
        ("id,fold\n007,1\n", "which one holds the label"),
        ("id,label\n", "lists no images"),
        ("id,label\n007,cat\n".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_table_in_doubt_is_refused_with_its_cause(root, text, message):
    write(root / "train.csv", text)
    with pytest.raises(InputError, match=f"train.csv.*{message}"):
        opened(root)


@pytest.mark.parametrize(
    ("labels", "warning"), [("dog dog. cat", "'dog' and 'dog.' count as two"), ("0 1 1?", "but '1?' is not")]
)
def test_a_label_that_looks_like_a_slip_gets_a_warning(root, caplog, labels, warning):
    rows = [f"{name}\t{label}\n" for (name, _), label in zip(WANTED, labels.split(), strict=True)]
    write(root / "train.csv", "".join(rows)), write(root / "val.csv", rows[0].removeprefix("train/"))
    assert len(opened(root).classes) == 3 and warning in caplog.text


def test_flags_choose_the_columns(root, capsys):
    write(root / "train.csv", "mask,photo,species,breed\né.png,007.png,cat,tabby\n007.png,é.png,dog,pug\n")
    write(root / "val/é.png", "x")
    (root / "val.csv").write_text((root / "train.csv").read_text())
    assert opened(root, label_column="Breed").classes == ("pug", "tabby")
    data = opened(root, image_column="1", label_column="3")
    assert listing(data.train, root) == [("train/é.png", 0), ("train/007.png", 1)]
    assert main(["data", "check", "--quick", str(root), "--label-column", "kind"]) == 2
    assert "--label-column is 'kind', but" in capsys.readouterr().err


def test_subfolders_that_are_no_classes(tmp_path, caplog):
    for name in ("train/x/1.png", "train/y/2.png", "val/x/3.png"):
        write(tmp_path / name, "x")
    write(tmp_path / "train.csv", "file,label\n/old/x/1.png,cat\n2,dog\ny/1.png,dog\n")
    assert opened(tmp_path).classes == ("x", "y") and not caplog.text
    (tmp_path / "train").rename(tmp_path / "images")
    write(tmp_path / "val.csv", "3,cat\n")
    wanted = [("images/x/1.png", 0), ("images/y/2.png", 1), ("images/y/1.png", 1)]  # The last is missing.
    assert listing(opened(tmp_path).train, tmp_path) == wanted


def test_a_name_that_fits_two_images_is_refused(root):
    write(root / "train/007.jpg", "x")
    write(root / "train.csv", "id,label\né,a\n007,b\n")
    with pytest.raises(InputError, match=r"line 3: '007' could be train/007.jpg or train/007.png"):
        opened(root)


@pytest.mark.parametrize("text", ["id\nt\n", "id,width\nt,32\n", "id,label\nt,\n", "t.png\n"])
def test_a_competitions_test_table_is_no_validation_set(root, text):
    write(root / "train.csv", "id,label\n007,a\né,b\n")
    (root / "val.csv").rename(root / "test.csv").write_text(text)
    with pytest.raises(InputError, match=r"test.csv has no labels.*--val-split"):
        opened(root)
    write(root / "test.csv", "id,label\nt,b\n")
    assert listing(opened(root).val, root) == [("test/t.png", 1)]


def test_a_table_past_the_limit_is_refused_unread(root):
    os.truncate(write(root / "train.csv", ""), table_file.MAX_BYTES + 1)
    with pytest.raises(InputError, match="more than the limit of 256 MiB"):
        opened(root)


def val_list(root, text):
    for name in ("train/ant/1.png", "train/bee/1.png", "train/tabby cat/1.png", "val/v0.png", "val/v1.png"):
        write(root / name, "x")
    write(root / "val.txt", text)
    return listing(opened(root).val, root)


@pytest.mark.parametrize(
    "text",
    [
        "image_id,fold,label\nv0.png,1,2\nv1.png,1,0\n",
        "v0 tabby cat\nv1 ant\n",
        "image fold label\nv0 1 tabby cat\nv1 1 ant\n",
        "v0.png\ttabby cat\t0\t1\t2\t2\nv1.png\tant\t1\t1\t2\t2\n",
    ],
)
def test_a_validation_lists_label_is_the_one_meant(tmp_path, text, caplog):
    assert val_list(tmp_path, text) == [("val/v0.png", 2), ("val/v1.png", 0)]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v1.png,0\nv0.png,,2\n", "line 2: the label is missing"),
        ("image,label,fold\nv0.png,,2\n", "line 2: the label is missing"),
        ("v0.png,1,0\n", "line 1: any of '1', '0' could be the label"),
        ("v0 ant 2\n", "line 1: the label 'ant 2'"),
        ("v0 ant hill\n", "line 1: the label 'ant hill'"),
        ("v9,ant\nv0,bee\n", "line 1: expected"),
    ],
)
def test_a_validation_row_in_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"val.txt, {message}"):
        val_list(tmp_path, text)


def test_no_row_is_dropped_without_a_word(tmp_path, caplog):
    assert val_list(tmp_path, "v9 tabby cat\nv1 ant\n") == [("val/v1.png", 0)]
    assert "line 1: 'v9 tabby cat' is taken for a heading" in caplog.text

import zipfile
from random import Random

import pytest

from hvdtrain.data.images import CorruptImage
from hvdtrain.data.readers import lists
from hvdtrain.errors import InputError
from tests.data import samples
from tests.data.samples import listing, opened, write

WANTED = [("a/one.jpg", 0), ("b/café noir, 2.JPG", 1)]


@pytest.fixture(autouse=True, params=[1, lists.BLOCK], ids=["a block per line", "one block"])
def _block(request, monkeypatch):
    monkeypatch.setattr(lists, "BLOCK", request.param)


def train_of(root, text):
    for name, _ in WANTED:
        write(root / name, "x")
    write(root / "val_map.txt", "a/other.jpg\t0\n")
    write(root / "train_map.txt", text)
    return listing(opened(root).train, root)


@pytest.mark.parametrize(
    "text",
    [
        "a/one.jpg\t0\nb/café noir, 2.JPG\t1",
        "\ufeffa/one.jpg\t0\r\n\r\nb/café noir, 2.JPG\t1\r\n\r\n",
        "a/one.jpg\t0\rb/café noir, 2.JPG\t1\r",
        "Export of 2024\n\npath\tlabel\na/one.jpg\t0\t\t\n\t\t\t\nb/café noir, 2.JPG\t1\t\t\n",
        "# by hand\n7\t.../a/one.jpg\t0\nkey\t...\\b\\café noir, 2.JPG\t1\n",
        'path,label\na/one.jpg,0\n"b/café noir, 2.JPG",1\n',
        "a/one.jpg, 0\nb/café noir, 2.JPG, 1\n",
        "0,a/one.jpg,0\n1,b/café noir, 2.JPG,1\n",
        '"a/one.jpg";"0.0"\n"b/café noir, 2.JPG";"1.0"\n',
        'label,path,size\n0,a/one.jpg,\n1.0e+00,"b/café noir, 2.JPG",7\n',
        ',path,label,size\n0,a/one.jpg,0,5\n1,"b/café noir, 2.JPG",1,7\n',
        "a/one.jpg 0\nb/café noir, 2.JPG   1\n",
    ],
)
def test_the_usual_savings_give_the_same_index(tmp_path, text):
    assert train_of(tmp_path, text) == WANTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/one.jpg\tcat\n", ", line 1: the label 'cat'"),
        ("a/one.jpg\t0\n\na/one.jpg\t-1\n", ", line 3: the label '-1'"),
        ("a/one.jpg\t1.5\n", ", line 1: the label '1.5'"),
        ("a/one.jpg\t99999999999\n", ", line 1: the label '99999999999'"),
        ("path,label,size\na/one.jpg,,5\n", ", line 2: the label is missing"),
        ("a/one.jpg\t\t1\n", ", line 1: the label is missing"),
        ("a/one.jpg\t1\t0\n", ", line 1: any of '1', '0' could be the label.*--label-column"),
        ("a/one.xyz\t0\na/one.jpg\t0\n", ", line 1: expected"),
        ("a/one.xyz 0\na/one.jpg 0\n", ", line 1: expected"),
        ("a/one.jpg\n", ", line 1: expected"),
        ("0\ta/one.jpg\n", ", line 1: expected"),
        ("a/one.jpg\t0\nTotal\t1\n", ", line 2: expected"),
        ("gone.zip@/1.jpg\t0\n", ", line 1: cannot read .*gone.zip: No such file"),
        pytest.param("x" * 100_000, ", line 1: it is longer than the limit", id="one long line"),
        ("path\tlabel\n", " lists no images"),
        ("a/one.jpg\t0\n".encode("utf-16"), " is not UTF-8"),
        ("a/one.jpg\t0\n".encode("utf-16-le"), " is not UTF-8"),
        ("é.jpg\t0\n".encode("cp1252"), " is not UTF-8"),
    ],
)
def test_a_bad_map_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"train_map.txt{message}"):
        train_of(tmp_path, text)


def test_a_validation_label_beyond_the_training_classes_is_named(tmp_path):
    write(samples.as_map(tmp_path) / "val_map.txt", "a.jpg\t2\nb.jpg\t3\n")
    with pytest.raises(InputError, match=r"val_map.txt, line 2: the label '3' .* from 0 to 2"):
        opened(tmp_path)


def test_dots_follow_the_map_and_other_paths_follow_the_data(tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "maps/val_map.txt", "d.jpg\t0\n")
    write(tmp_path / "maps/train_map.txt", f".../a.jpg\t0\nb.jpg\t1\n{tmp_path}/c.jpg\t1\n")
    data = opened(tmp_path / "data", config_dir=str(tmp_path / "maps"))
    assert listing(data.train, tmp_path) == [("maps/a.jpg", 0), ("data/b.jpg", 1), ("c.jpg", 1)]
    assert data.classes == ("0", "1")


def test_labels_counted_from_one_get_a_warning(tmp_path, caplog):
    train_of(tmp_path, "a/one.jpg\t1\n")
    assert "1 of 2 classes have no training images" in caplog.text


def test_zip_members_and_plain_files_mix(tmp_path):
    write(tmp_path / "a.jpg", "plain")
    with zipfile.ZipFile(tmp_path / "é.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("é/b.jpg", "packed")
    write(tmp_path / "val_map.txt", "d.jpg\t0\n")
    write(tmp_path / "train_map.txt", "a.jpg\t0\né.zip@\\é\\b.jpg\t0\na.jpg\t0\n")
    assert [opened(tmp_path).train.store.read(row) for row in range(3)] == [b"plain", b"packed", b"plain"]


def test_a_truncated_zip_is_refused(tmp_path):
    archive = samples.as_zip(tmp_path) / "train.zip"
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cannot read .*train.zip"):
        opened(tmp_path)


@pytest.mark.parametrize("zip64_from", [2**31 - 1, 300, 0])
def test_zip_members_read_as_zipfile_reads_them(tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    random = Random(zip64_from)
    members = {f"d{i % 3}/{i}.jpg": random.randbytes(random.randrange(50)) * 9 for i in range(60)}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.comment = b"made for a test"
        for name, data in members.items():
            info = zipfile.ZipInfo(name)
            info.comment, info.extra = b"note", b"\x99\x99\x02\x00ab"
            archive.writestr(info, data, random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    write(tmp_path / "val_map.txt", "d.jpg\t0\n")
    write(tmp_path / "train_map.txt", "".join(f"a.zip@/{name}\t0\n" for name in [*members, "gone.jpg"]))
    store = opened(tmp_path).train.store
    assert [store.read(row) for row in range(60)] == list(members.values())
    with pytest.raises(CorruptImage, match="No such file"):
        store.read(60)


def test_a_zip_of_another_compression_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("1.jpg", "x")
    with pytest.raises(InputError, match="stored or deflated"):
        train_of(tmp_path, "a.zip@/1.jpg\t0\n")


@pytest.mark.parametrize("delimiter", "\t,; ")
def test_a_long_map_keeps_its_entries_and_line_numbers(tmp_path, delimiter):
    entries = [(f"é {i % 7}/{i:040}.Jpg", i % 5) for i in range(6000)]
    text = "".join(f".../{name}{delimiter}{label}\n" for name, label in entries)
    assert train_of(tmp_path, text) == entries
    with pytest.raises(InputError, match="line 6001: the label '1000000'"):
        train_of(tmp_path, f"{text}a.jpg{delimiter}1000000\n")

from pathlib import Path

import pytest

from lightning_freq import InputError, ResultWarning
from lightning_freq.data.config import DataConfig
from lightning_freq.data.sources.opening import evaluation_images
from tests.data.pictures import choices

CLEAN = "file,label\n001.jpg,3\nbé b.jpg,0\nNA.png,12\n"
EXPECTED = {"images/001.jpg": "3", "images/bé b.jpg": "0", "images/NA.png": "12"}


def read(content, **settings):
    Path("data/images").mkdir(parents=True, exist_ok=True)
    for name in EXPECTED:
        Path("data", name).touch()
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    images = evaluation_images(DataConfig("data", labels="labels.csv", **settings), 32)
    return {
        name: images.classes[i]
        for name, i in zip(images.ids.to_pylist(), images.labels, strict=True)
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n") + ",,,\n",
        "\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.removeprefix("file,label\n").strip(),
        CLEAN.replace(".jpg", "").replace(".png", ""),
        CLEAN.replace(",3", ",3.0").replace("001", ".\\images\\001"),
        CLEAN.replace(",3", ",3.000000000000000000e+00").replace(",12", ",1.2E+01"),
        "label,file\n3,001.jpg\n0,bé b.jpg\n12,NA.png\n",
        '001.jpg 3\n"bé b.jpg"  0\nNA.png 12\n',
        CLEAN.replace("\n", ",x\n"),
        "Labels of 2024\n\n" + CLEAN,
        "Labels, as of May, by me\n" + CLEAN.replace(",", ";"),
        "Labels of 2024,\nv2,\n" + CLEAN.replace("file,label", "Foto,Art"),
        "Labels of 2024\n" + CLEAN.removeprefix("file,label\n"),
        "file,note,Label\n001.jpg,blurred,3\nbé b.jpg,,0\nNA.png,2,12\n",
        ",Foto,Art\n0,001.jpg,3\n1,bé b.jpg,0\n2,NA.png,12\n",
        "3,001,x\n0,bé b,x\n12,NA,x\n",
    ],
)
def test_each_way_of_saving_a_label_file_reads_the_same(content):
    assert read(content) == EXPECTED


def test_columns_can_be_named_and_labels_can_count_from_1():
    content = "n,True Label,Id\n9,4,001\n9,1,bé b\n9,13,NA\n"
    assert read(content, file_column="id", label_column="True Label", first_label=1) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "gone.jpg,1\n", 'row 5, names a file that is not in .*"gone.jpg"'),
        ("gone.jpg,1\n001.jpg,3\n", 'row 1, names a file that is not in .*"gone.jpg"'),
        (CLEAN + "001.jpg,3\n", 'repeats an earlier file: "001.jpg"'),
        (CLEAN.replace(",0", ","), 'empty label: "bé b.jpg"'),
        (CLEAN.replace(",0", ",#N/A"), 'row 3, has no label, but: "#N/A"'),
        (CLEAN.replace(",0", ",NaN"), 'row 3, has no label, but: "NaN"'),
        (CLEAN.replace(",0", ",0 or 1"), 'row 3, has text where .* numbers: "0 or 1"'),
        (CLEAN.replace(",3", ",a b").replace(",0", ",a\xa0b"), "only in case or spaces"),
        (CLEAN.replace(",0", ",0,1"), 'row 3, has more cells than the header: "1"'),
        ("Title\ngone,1\n001,3\n", 'row 2, names a file that is not in .*"gone"'),
        ("file,label,set\n001,3,train\nNA,1,test\n", 'in the splits "train", "test"'),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        ("", "empty"),
    ],
)
def test_a_faulty_label_file_is_refused_by_name(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("header", ["", "Foto\tBreite\tDie Art\n"])
def test_a_column_that_nothing_points_to_is_asked_for(header):
    content = header + "001.jpg\t7\t3\nbé b.jpg\t5\t0\nNA.png\t7\t12\n"
    with pytest.raises(InputError, match="which column") as refusal:
        read(content)
    widths, labels = (word.partition("=")[2] for (word,) in choices(refusal.value))
    assert read(content, label_column=labels) == EXPECTED
    assert sorted(read(content, label_column=widths).values()) == ["5", "7", "7"]


def test_a_row_of_data_is_never_taken_for_the_header():
    with pytest.raises(InputError, match="or its number"):
        read("001.jpg,cat\nNA.png,dog\n", file_column="001.jpg", label_column="cat")


def test_tiny_imagenet_needs_no_setting():
    rows = {"val_0.JPEG": "n01629819", "val_1.JPEG": "n01443537"}
    for name, label in rows.items():
        for file in (f"train/{label}/images/{label}_0.JPEG", f"val/images/{name}"):
            Path("tiny", file).parent.mkdir(parents=True, exist_ok=True)
            Path("tiny", file).touch()
    lines = (
        f"{name}\t{label}\t{n}\t{2 * n}\t9\t9\n" for n, (name, label) in enumerate(rows.items())
    )
    Path("tiny/val/val_annotations.txt").write_text("".join(lines))
    images = evaluation_images(DataConfig("tiny"), 64)
    assert [images.classes[label] for label in images.labels] == list(rows.values())


def test_images_without_a_row_are_reported():
    with pytest.warns(ResultWarning, match="no row for .*NA.png"):
        assert len(read(CLEAN.removesuffix("NA.png,12\n"))) == 2

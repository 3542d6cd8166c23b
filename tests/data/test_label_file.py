from pathlib import Path

import pytest

from lightning_freq import InputError, ResultWarning
from lightning_freq.data.config import DataConfig
from lightning_freq.data.sources.opening import evaluation_images

CLEAN = "file,label\n001.jpg,3\nbé b.jpg,0\nNA.png,12\n"
EXPECTED = {"images/001.jpg": "3", "images/bé b.jpg": "0", "images/NA.png": "12"}


def read(content, **settings):
    Path("data/images").mkdir(parents=True)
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
        (CLEAN.replace("\n", ",x\n"), "data.file_column"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        ("", "empty"),
    ],
)
def test_a_faulty_label_file_is_refused_by_name(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_images_without_a_row_are_reported():
    with pytest.warns(ResultWarning, match="no row for .*NA.png"):
        assert len(read(CLEAN.removesuffix("NA.png,12\n"))) == 2

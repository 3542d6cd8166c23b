"""Which output a label means: known, or asked."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from timm.data import ImageNetInfo

from lightning_freq import BandDataModule, InputError, load_config
from lightning_freq.data.classes import readable
from lightning_freq.data.config import DataConfig
from lightning_freq.data.external.dataset import loader_outputs
from lightning_freq.data.head import label_with_outputs
from lightning_freq.data.sources.opening import evaluation_images
from tests.data.pictures import choices, noise

IMAGENET = ImageNetInfo().label_names()
WITH_BACKGROUND = ["background", *ImageNetInfo().label_descriptions()]
TWELVE = [str(number) for number in range(12)]
AS_TEXT = [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3]


def write_folders(names):
    for name in names:
        Path("data", name).mkdir(parents=True, exist_ok=True)
        for file in ("0.png", "1.png"):
            Path("data", name, file).touch()


def outputs_of(names, head, *settings):
    """The output of each class folder. `head` is the outputs' names, or their count."""
    write_folders(names)
    config = load_config("data.path=data", *settings).data
    head, count = (None, head) if isinstance(head, int) else (head, len(head))
    images = label_with_outputs(evaluation_images(config, 8), head, count, config)
    found = dict(zip(images.ids.to_pylist(), images.labels.tolist(), strict=True))
    return [found[f"{name}/0.png"] for name in names]


@pytest.mark.parametrize(
    ("names", "head", "settings", "expected"),
    [
        (["n03888257", "Tench", "golf_ball"], IMAGENET, [], [701, 0, 574]),
        (["n03888257", "Tench"], WITH_BACKGROUND, [], [702, 1]),
        (["0", "217"], WITH_BACKGROUND, [], [1, 218]),
        (["5", "1000"], WITH_BACKGROUND, [], [5, 1000]),
        (["5", "217"], WITH_BACKGROUND, ["data.first_label=1"], [5, 217]),
        (["0", "1", "10", "002"], IMAGENET, [], [0, 1, 10, 2]),
        (["cat", "dog"], ["dog", "background", "Cat"], [], [2, 0]),
        (["2", "10"], ["10", "2"], [], [1, 0]),
        (["1", "A"], ["A", "0", "1"], [], [2, 0]),
        (["dog", "cat"], 2, [], [1, 0]),
        ([f"{number:02}" for number in range(12)], 12, [], list(range(12))),
        (["1", "2", "3"], 3, ["data.first_label=1"], [0, 1, 2]),
        (["2", "3"], ["1", "2", "3"], ["data.first_label=1"], [1, 2]),
        (["2", "3"], ["0", "1", "2"], ["data.first_label=1"], [1, 2]),
        (["2", "10"], 12, [], [2, 10]),
    ],
)
def test_what_the_names_settle(names, head, settings, expected):
    assert outputs_of(names, head, *settings) == expected


@pytest.mark.parametrize(
    ("names", "head", "expected"),
    [
        (TWELVE, 12, {"numeric": list(range(12)), "text": AS_TEXT}),
        (["n03888257", "n01440764"], 1000, {"imagenet": [701, 0], "text": [1, 0]}),
        (["n03888257", "n01440764"], 1001, {"imagenet": [702, 1], "text": [1, 0]}),
        (
            ["3", "217"],
            WITH_BACKGROUND,
            {"imagenet": [4, 218], "numeric": [3, 217], "text": [1, 0], "1": [2, 216]},
        ),
        (["1", "2", "3"], 3, {"text": [0, 1, 2], "1": [0, 1, 2]}),
        (["cat", "dog"], 3, {"text": [0, 1]}),
        (["apple", "pear"], ["cat", "dog"], {"text": [0, 1]}),
    ],
)
def test_what_they_leave_open_is_asked_and_each_choice_works(names, head, expected):
    with pytest.raises(InputError) as refusal:
        outputs_of(names, head)
    *orders, by_map = choices(refusal.value)
    found = {words[-1].partition("=")[2]: outputs_of(names, head, *words) for words in orders}
    assert found == expected
    Path("FILE").write_text("".join(f"{name},1\n" for name in names))
    assert outputs_of(names, head, *by_map) == [1] * len(names)


def test_a_name_that_fits_no_output_or_several_is_refused():
    with pytest.raises(InputError, match=r'"dog" is not among(?s:.*)data\.class_map'):
        outputs_of(["dog"], IMAGENET)
    with pytest.raises(InputError, match='"dog" fits several'):
        outputs_of(["dog"], ["dog", "Dog"])
    assert readable(["n03888257"]) == ["parachute"]


@pytest.mark.parametrize(
    "table",
    [
        "dog,207\nfish,0\n",
        "class;output\ndog;207\nfish;n01440764\n",
        "output,class\n207,dog\n0,fish\n",
        "2.07e+02 dog\n0.00e+00 fish\n",
        "My map, of May\n\nclass,output,note\ndog,207,3\nfish,tench,\n",
        "dog,207,a retriever\nfish,0,any\n",
        ",Klasse,Ausgang\n0,dog,207\n1,fish,0\n",
    ],
)
def test_each_way_of_saving_a_class_map_reads_the_same(table):
    Path("map.csv").write_text(table)
    assert outputs_of(["dog", "fish"], IMAGENET, "data.class_map=map.csv") == [207, 0]


@pytest.mark.parametrize("first_label", [0, 1])
def test_a_class_map_names_the_classes_as_the_data_writes_them(first_label):
    Path("map.csv").write_text("output,class\n2,1\n3,2\n1,3\n")
    settings = ("data.class_map=map.csv", f"data.first_label={first_label}")
    assert outputs_of(["1", "2", "3"], 4, *settings) == [2, 3, 1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("1,3\n3,9\n", 'has no row for class "2"'),
        ("1,3\n2,\n3,9\n", 'gives class "2" the output ""'),
        ("1,3\n2,10\n3,9\n", 'gives class "2" the output "10"'),
        ("1,3\n2,4\n2,5\n3,9\n", 'repeats class "2"'),
        ("1,7,4\n2,8,5\n3,9,6\n", "has 3 columns"),
    ],
)
def test_a_faulty_class_map_is_refused_by_its_name(table, message):
    Path("map.csv").write_text(table)
    with pytest.raises(InputError, match=f"map.csv {message}"):
        outputs_of(["1", "2", "3"], 10, "data.class_map=map.csv")


def test_the_order_that_a_parquet_file_stores_is_that_of_unnamed_outputs():
    label = datasets.ClassLabel(names=["ship", "unused", "cat"])
    features = datasets.Features(image=datasets.Image(), label=label)
    rows = {"image": [noise(0), noise(1)], "label": [2, 0]}
    datasets.Dataset.from_dict(rows, features).to_parquet("data/test.parquet")
    config = DataConfig("data")
    images = evaluation_images(config, 32)
    assert label_with_outputs(images, None, 3, config).labels.tolist() == [2, 0]
    assert label_with_outputs(images, ["cat", "ship"], 2, config).labels.tolist() == [0, 1]
    with pytest.raises(InputError, match="class_order=numeric"):
        label_with_outputs(images, None, 10, config)


def test_a_training_keeps_its_own_order():
    write_folders(TWELVE)
    assert BandDataModule("data", class_order="numeric").classes == tuple(TWELVE)
    with pytest.raises(InputError, match="already trained"):
        BandDataModule("data", class_order="text").train_dataloader()


def of_loader(classes, labels, head, **settings):
    head, count = (None, head) if isinstance(head, int) else (head, len(head))
    dataset = classes and SimpleNamespace(classes=classes)
    found = loader_outputs(dataset, labels, head, count, DataConfig(**settings))
    return labels if found is None else [found[label] for label in labels]


@pytest.mark.parametrize(
    ("classes", "labels", "head", "settings", "expected"),
    [
        (["cat", "dog"], [0, 1], ["dog", "bird", "cat"], {}, [2, 0]),
        (["cat", "dog"], [0, 1], 5, {}, [0, 1]),
        (["cat", "dog"], [0, 1], ["Katze", "dog"], {}, [0, 1]),
        (["n01440764", "n03888257"], [0, 1], IMAGENET, {}, [0, 701]),
        (["n01440764", "n03888257"], [0, 701], IMAGENET, {}, [0, 701]),
        (["n01440764", "n03888257"], [0, 1], 1000, {"class_order": "imagenet"}, [0, 701]),
        (["n01440764", "n03888257"], [0, 1], 1000, {"class_order": "numeric"}, [0, 1]),
        (sorted(TWELVE), [2, 4], 12, {}, [2, 4]),
        (sorted(TWELVE), [2, 4], 12, {"class_order": "numeric"}, [10, 2]),
        (None, [3, 217], WITH_BACKGROUND, {}, [3, 217]),
        (None, [0, 217], WITH_BACKGROUND, {"class_order": "imagenet"}, [1, 218]),
        (["cat", "dog"], [0, 1], 5, {"class_map": "map.csv"}, [4, 2]),
    ],
)
def test_a_loaders_labels_stand_unless_names_or_settings_say_otherwise(
    classes, labels, head, settings, expected
):
    Path("map.csv").write_text("cat,4\ndog,2\n")
    assert of_loader(classes, labels, head, **settings) == expected


@pytest.mark.parametrize(
    ("classes", "head"),
    [
        (["n01440764", "n03888257"], 1000),
        (["cat", "hound"], ["dog", "cat"]),
        (["cat", "hound"], ["cat", "dog", "bird"]),
        (None, WITH_BACKGROUND),
    ],
)
def test_a_loader_whose_labels_may_mean_other_outputs_is_asked_about(classes, head):
    with pytest.raises(InputError, match="class_order=numeric"):
        of_loader(classes, [0, 1], head)


def test_a_lone_folder_of_images_is_offered_a_label_file():
    with pytest.raises(InputError, match=r"one of these:\n  data\.labels=FILE"):
        outputs_of(["images"], IMAGENET)
    Path("labels.csv").write_text("file,label\n0.png,n03888257\n1.png,n01440764\n")
    config = load_config("data.path=data", "data.labels=labels.csv").data
    images = label_with_outputs(evaluation_images(config, 8), IMAGENET, 1000, config)
    assert images.labels.tolist() == [701, 0]

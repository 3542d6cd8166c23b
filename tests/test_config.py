from pathlib import Path

import pytest

from lightning_freq import InputError, load_config
from lightning_freq.models.user_code import check_named_by_user
from lightning_freq.parsing import shipped

CLEAN = "band: lp65\nattack:\n  eps: 2/255\ntrain:\n  lr: 1e-4\neval:\n  bands: [lp10, hp30]\n"


def from_file(content):
    Path("my.yaml").write_bytes(content)
    return load_config(files=["my.yaml"])


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("attack.eps=2/255", [2 / 255]),
        ("attack.eps=[1/255, 0.5]", [1 / 255, 0.5]),
        ("train.lr=1e-4", 1e-4),
        ("train.lr=1", 1.0),
        ("train.epochs=010", 10),
        ("band=LP65", "lp65"),
        ("eval.bands=lp10,hp30", ["lp10", "hp30"]),
        ("eval.bands=[lp10, 'hp30']", ["lp10", "hp30"]),
        ("attack.method=FPGD", ["fpgd"]),
        ("attack.placement=Adaptive", ["adaptive"]),
        ("attack.norm=L2", "l2"),
        ("attack.loss=DLR", ["dlr"]),
        ("train.adversarial.method=FPGD", "fpgd"),
        ("train.optimizer=AdamW", "adamw"),
        ("trainer.precision=BF16", "bf16-mixed"),
        ("data.builtin=CIFAR10", "cifar10"),
        ("data.alpha=White", "white"),
        ("model.normalisation=ImageNet", "imagenet"),
        ("out=CPU", "CPU"),
        ("out=~", "~/"),
        ("data.skip_damaged=yes", True),
        ("eval.limit=~", None),
        *((f"data.path={text}", text) for text in ("no", "010", "1.10", "a b/é$x${y}=z", "~/x")),
    ],
)
def test_a_setting_means_what_was_typed(setting, value):
    assert load_config(setting).flat()[setting.partition("=")[0]] == value


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        b"band: LP65 # mine\nattack.eps: 2/255\ntrain.lr: 0.0001\neval.bands: lp10,hp30\ndata:\n",
    ],
)
def test_a_file_saved_in_another_way_means_the_same(content):
    assert from_file(content) == from_file(CLEAN.encode()) != load_config()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", 'Did you mean "train.epochs"'),
        ("epochs=3", 'Did you mean "train.epochs"'),
        ("train.epochs=-1", "train.epochs=-1"),
        ("train.epochs=2.5", "whole number"),
        ("train.lr=nan", "train.lr=nan"),
        ("attack.eps=8", "8/255"),
        ("attack.eps=1/0", "attack.eps"),
        ("attack.eps=0,5", "decimal point"),
        ("attack.method=fgpd", 'Did you mean "fpgd"'),
        ("data.size=1000000", "data.size"),
        ("data.path=???", "not a value"),
        ("lp65", "key=value"),
        ("..", "as in data.path=.."),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        load_config(setting)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  lr: fast\n", "my.yaml: train.lr"),
        (b"train:\n\tlr: 1\n", "my.yaml, line 2"),
        (b"- band\n", "my.yaml: expected"),
        (b"band: lp1\nband: lp2\n", "set twice"),
        (b"a: &a [*a]\n", "my.yaml"),
        (b"#" * 2_000_000, "the limit"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(content, message):
    with pytest.raises(InputError, match=message):
        from_file(content)


def test_later_layers_win():
    Path("my.yaml").write_text("train: {epochs: 7, lr: 0.5}")
    config = load_config("train.lr=0.25", files=["demo", "my.yaml"])
    assert (config.data.builtin, config.train.epochs, config.train.lr) == ("demo", 7, 0.25)


@pytest.mark.parametrize("preset", sorted(shipped("conf").glob("*.yaml")), ids=str)
def test_each_preset_survives_being_saved(preset):
    config = load_config("out=no", "wandb.tags=010", "attack.eps=1e-5", files=[preset.stem])
    assert from_file(config.to_yaml().encode()) == config


ARGUMENTS = {
    "64": 64,
    "-1": -1,
    "0.5": 0.5,
    "1e-5": 1e-5,
    "1/4": 0.25,
    "1.0": 1.0,
    "inf": float("inf"),
    "True": True,
    "no": False,
    "null": None,
    "None": None,
    "none": "none",
    "gelu": "gelu",
    "2,2,2": [2, 2, 2],
    "[3]": [3],
    "(3, 4)": [3, 4],
    "[]": [],
    "[[1,2],[a]]": [[1, 2], ["a"]],
    "'010'": "010",
    '"1e-4"': "1e-4",
    "'a,b'": "a,b",
    "''": "",
    "['1', M]": ["1", "M"],
    "a b/é${x}": "a b/é${x}",
    "it's": "it's",
}


def test_a_models_argument_has_the_type_that_it_looks_and_keeps_it_when_saved():
    typed = [f"model.args.x{number}={text}" for number, text in enumerate(ARGUMENTS)]
    expected = {f"x{number}": value for number, value in enumerate(ARGUMENTS.values())}
    config = load_config(*typed, "model.args.head.width=8")
    for found in (config, from_file(config.to_yaml().encode())):
        assert repr(found.model.args) == repr(expected | {"head": {"width": 8}})
        assert found.flat()["model.args.head.width"] == 8


def test_arguments_in_a_file_layer_with_those_typed():
    Path("my.yaml").write_text(
        'model:\n  args:\n    a: "1"\n    b: 2\n    c:\n    - 3\n    - x, y\n'
    )
    found = load_config("model.args.b=5", files=["my.yaml"]).model.args
    assert found == {"a": "1", "b": 5, "c": [3, "x, y"]}
    assert from_file(b"model:\n  args:\n") == load_config()
    with pytest.raises(InputError, match=r"as in model\.args\.width=64"):
        load_config("model.args=width")


def test_a_section_knows_what_the_user_set_even_to_its_default():
    data = load_config("data.seed=0", files=["demo"]).data
    assert data.keys_given == {"seed"}


def test_code_in_any_setting_of_a_runs_file_is_refused_until_it_is_typed():
    Path("run.json").touch()
    Path("config.yaml").write_text("wandb:\n  tags: [plain, 'my.py:Mix']")
    plain, code = load_config(files=["config.yaml"]).wandb.tags
    check_named_by_user(plain)
    with pytest.raises(InputError, match=r"add wandb\.tags=plain,my\.py:Mix to"):
        check_named_by_user(code)
    typed = load_config("wandb.tags=plain,my.py:Mix", files=["config.yaml"])
    check_named_by_user(typed.wandb.tags[1])


def test_an_argument_inside_a_list_is_refused():
    with pytest.raises(InputError, match=r"model\.args\.a\.b"):
        load_config("model.args.a=[1]", "model.args.a.b=2")

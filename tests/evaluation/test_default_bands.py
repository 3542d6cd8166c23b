import pytest

from lightning_freq.config import build
from lightning_freq.evaluation.conditions import default_bands
from lightning_freq.parsing import from_argument, shipped
from lightning_freq.spectral import parse_bands
from lightning_freq.studies.definition import load_study

STUDIES = sorted(path.stem for path in shipped("experiments").glob("*.yaml"))


def configs(name, *settings):
    study = load_study(name, (), [from_argument(one) for one in ("data.path=x", *settings)])
    return [build(run.settings) for run in study.runs]


@pytest.mark.parametrize(
    ("size", "names"),
    [
        ((224, 224), "full,lp10,lp30,lp65,hp10,hp30,hp65,bp0:120:15"),
        ((128, 128), "full,lp10,lp30,lp65,hp10,hp30,hp65,bp0:105:15"),
        ((32, 32), "full,lp2,lp4,lp9,hp2,hp4,hp9,bp0:16:2"),
        ((64, 100), "full,lp3,lp9,lp19,hp3,hp9,hp19,bp0:32:4"),
        ((448, 448), "full,lp20,lp60,lp130,hp20,hp60,hp130,bp0:240:30"),
    ],
)
def test_the_default_bands_cover_the_spectrum_of_each_size(size, names):
    assert default_bands(size) == parse_bands(names)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_no_shipped_study_names_an_empty_band_at_32_pixels(name):
    for config in configs(name, "data.size=32"):
        named = [config.band or "full", config.train.adversarial.band, *(config.eval.bands or ())]
        named = {*named, *config.attack.bands} - {"in", "out"}
        assert all(band.bins(32, 32) for band in parse_bands(named))
        for text in config.eval.perturbations or ():
            text.perturbation.check(32, 32)


def test_a_studys_own_radii_follow_the_size_and_a_users_never_do():
    def bands(*settings):
        return parse_bands(configs("band-sweep", *settings)[0].eval.bands)

    assert bands() == parse_bands("full,lp10:110:10,hp10:110:10")
    assert bands("data.size=32") == parse_bands("full,lp2:16:2,hp2:16:2")
    assert bands("data.size=32", "study.bands=lp10") == parse_bands("lp10")


def test_a_study_takes_its_size_from_small_images_or_from_a_run(stripes, trained):
    def first_bands(name, *settings):
        return configs(name, f"data.path={stripes}", *settings)[0].eval.bands[:2]

    assert configs("robust-training", f"data.path={stripes}")[1].band == "lp4"
    assert first_bands("band-sweep", f"study.models={trained}") == ["full", "lp2"]
    assert first_bands("band-sweep", "study.models=resnet18.a1_in1k") == ["full", "lp10"]


def test_a_setting_with_two_lists_holds_every_combination():
    settings = ("study.bands=bp2-4,bp4-8", "study.levels=0.1,0.2", "study.contrast=1")
    assert configs("critical-band", *settings)[0].eval.perturbations == [
        "masking:full:0:1",
        *("masking:bp2-4:0.1:1", "masking:bp2-4:0.2:1", "masking:bp4-8:0.1:1"),
        "masking:bp4-8:0.2:1",
    ]

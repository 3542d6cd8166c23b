"""Every kind of mask through `train`, `eval`, `report` and studies."""

import shutil

import numpy as np
import pandas as pd
import pytest

from lightning_freq import Band, InputError, evaluate, load_classifier, load_config, load_run, train
from lightning_freq.parsing import from_argument
from lightning_freq.spectral import array_mask
from lightning_freq.studies.definition import load_study
from lightning_freq.studies.manifest import write_manifest
from lightning_freq.studies.report import redraw
from tests import reference, tiny

KINDS = ["lp6_gauss", "hp3_butter2", "bp3-9_or170-10", "lp8_random1", "ring1of4"]


@pytest.fixture
def new_process(monkeypatch):
    """Forgets every array, as a process does that has only just started."""

    def forget():
        monkeypatch.setattr(array_mask, "_gains_by_name", {})

    return forget


def save_ring(path, name):
    np.save(path, reference.mask(name, 32, 32))
    return str(Band.parse(str(path)))


def short(stripes, out, *more):
    return [*tiny.settings(stripes, out), "model.name=test_resnet", "train.epochs=1", *more]


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS[2:])
def test_a_model_trains_on_a_mask_and_is_attacked_in_and_out_of_it(name, stripes, tmp_path):
    out = tmp_path / "run"
    others = ",".join(KINDS)
    more = f"band={name.upper()}", f"eval.bands={others}"
    train(load_config(*short(stripes, out, *more)))
    results = load_run(out).results
    assert set(results["band"]) == set(KINDS)
    assert set(results["attack_band"]) == {"", name, str(~Band.parse(name))}
    assert all(kind in (out / "report.html").read_text() for kind in KINDS)


@pytest.mark.slow
def test_a_model_trains_on_a_smooth_mask_with_the_default_attack(stripes, tmp_path):
    train(load_config(*short(stripes, tmp_path / "run", "band=lp6_gauss")))
    assert load_run(tmp_path / "run").info.band == "lp6_gauss"


@pytest.mark.slow
def test_masks_serve_as_band_augmentation(stripes, tmp_path):
    for name, bands in {"masks": ",".join(KINDS), "none": "full"}.items():
        more = "band=full", f"train.random_bands={bands}", "attack.method=none"
        train(load_config(*short(stripes, tmp_path / name, *more)))
    masked, plain = tiny.weights(tmp_path / "masks"), tiny.weights(tmp_path / "none")
    assert not all(masked[name].equal(plain[name]) for name in plain)


def test_a_wedge_holds_the_class_of_its_orientation_alone(trained, stripes, tmp_path):
    wedges = {"across": "lp9_or170-10", "down": "lp9_or80-100", "slanted": "lp9_or35-55"}
    bands = ",".join([*wedges.values(), *KINDS])
    settings = f"model.checkpoint={trained}", f"data.path={stripes}", f"eval.bands={bands}"
    evaluate(load_config(*settings, f"out={tmp_path / 'run'}"))
    recall = load_run(tmp_path / "run").classes.set_index(["band", "class"])["top1"]
    for name, wedge in wedges.items():
        assert recall[wedge, name] == 1
        assert recall[wedge].sum() < 3
    assert all(kind in (tmp_path / "run/report.html").read_text() for kind in KINDS)


@pytest.mark.slow
def test_a_run_outlives_its_arrays_file_and_its_own_place(stripes, tmp_path, new_process):
    own, other = tmp_path / "My Mask.npy", tmp_path / "Other.npy"
    names = save_ring(own, "lp10"), save_ring(other, "bp4-7")
    given = f"band={own}", f"eval.bands={other},bp4-7", f"attack.bands=in,out,{other}"
    train(load_config(*short(stripes, tmp_path / "first", *given)))
    clean = load_run(tmp_path / "first").clean.set_index("band")
    assert clean.loc[names[1], "top1"] == clean.loc["bp4-7", "top1"]

    save_ring(own, "lp11")
    with pytest.raises(InputError, match=f"band was {names[0]}"):
        train(load_config(*short(stripes, tmp_path / "first", *given)))

    own.unlink()
    other.unlink()
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    new_process()
    assert f"not_{names[0]}" in redraw(moved).read_text()
    new_process()
    train(load_config(*short(stripes, moved, *given)))
    new_process()
    train(load_config(f"out={moved}", files=[moved / "config.yaml"]))
    new_process()
    alone = shutil.copy(moved / "checkpoints/last.ckpt", tmp_path / "alone.ckpt")
    assert load_classifier(alone).spec.band == names[0]
    settings = f"model.checkpoint={alone}", f"data.path={stripes}", f"out={tmp_path / 'eval'}"
    assert evaluate(load_config(*settings))["top1"].item() == clean.loc[names[0], "top1"]
    with pytest.raises(InputError, match="No such file"):
        load_config(*short(stripes, tmp_path / "unrelated", *given))


def test_a_study_hands_its_arrays_to_its_runs(stripes, tmp_path, new_process):
    first, second = tmp_path / "A.npy", tmp_path / "B.npy"
    names = save_ring(first, "lp10"), save_ring(second, "lp5")
    given = f"study.bands={first}", f"sweep:eval.perturbations=noise:{second}:0.1"
    arguments = [*map(from_argument, (f"data.path={stripes}", f"out={tmp_path / 'study'}", *given))]
    study = load_study("band-sweep", [], arguments)
    write_manifest(study)
    first.unlink()
    second.unlink()
    new_process()
    config = load_config(*study.runs[0].arguments)
    assert (config.eval.bands, config.eval.perturbations) == ([names[0]], [f"noise:{names[1]}:0.1"])
    assert Band.parse(names[1]).bins(32, 32) == reference.mask("lp5", 32, 32).sum()
    new_process()
    assert load_study("band-sweep", [], arguments).runs[0].arguments == study.runs[0].arguments


@pytest.mark.slow
def test_new_processes_resume_an_array_run_to_the_weights_of_the_same_ring(stripes, tmp_path):
    save_ring(tmp_path / "mask.npy", "bp2-10")
    given = f"band={tmp_path / 'mask.npy'}", "train.epochs=2", "train.checkpoint_steps=3"
    train(load_config(*short(stripes, tmp_path / "ring", *given, "band=bp2-10")))
    train(load_config(*short(stripes, tmp_path / "first", *given)))
    (tmp_path / "mask.npy").unlink()
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    # As if it had been killed before its last save.
    (moved / "checkpoints/last.ckpt").unlink()
    manifest = moved / "run.json"
    manifest.write_text(manifest.read_text().replace('"finished": true', '"finished": false'))
    done = tiny.succeed("train", *short(stripes, moved, *given))
    assert "Resuming" in done.stdout + done.stderr
    found, expected = (pd.read_csv(out / "results.csv") for out in (moved, tmp_path / "ring"))
    assert sorted(found["top1"]) == sorted(expected["top1"])
    for name, weights in tiny.weights(tmp_path / "ring").items():
        assert tiny.weights(moved)[name].equal(weights)

import gc
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lightning_freq import load_classifier, load_config, train
from lightning_freq.errors import InputError
from tests import tiny

REAL_DATA = Path(os.environ.get("LIGHTNING_FREQ_TEST_DATA", tiny.CHECKOUT.parent / "shared/data"))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    """The libraries' objects live to the end, and each full collection would walk them all."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """No test reaches W&B, or writes to the user's own index cache."""
    home = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{home}/huggingface"))
        for name in ("XDG_CACHE_HOME", "HF_DATASETS_CACHE", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("NETRC", str(tmp_path_factory.getbasetemp() / "no-netrc"))
        patch.delenv("WANDB_API_KEY", raising=False)
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_once(name, make, tmp_path_factory):
    """A folder that the first of pytest's workers to need it makes for them all."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    folder, done = root / name / name, root / f"{name}.done"
    with FileLock(root / f"{name}.lock"):
        if not done.exists():
            make(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    return made_once("stripes", tiny.write_stripes, tmp_path_factory)


@pytest.fixture(scope="session")
def trained(stripes, tmp_path_factory):
    """A finished run that has learnt the stripes, with an offline W&B log."""
    more = (
        "train.epochs=8",
        "model.name=test_resnet",
        "wandb.mode=offline",
        "eval.bands=lp2,lp8,hp8",
    )

    def make(out):
        train(load_config(*tiny.settings(stripes, out), *more))

    return made_once("trained", make, tmp_path_factory)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("no real images: set LIGHTNING_FREQ_TEST_DATA")
    return REAL_DATA


@pytest.fixture(scope="session")
def resnet18():
    try:
        return load_classifier("resnet18.a1_in1k")
    except InputError as error:
        pytest.skip(f"no pretrained weights: {error}")

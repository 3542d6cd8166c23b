"""The commands that open each page of the manual, run as typed on a few small images."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_freq import load_classifier, load_config, train
from lightning_freq.data.classes import imagenet_classes
from tests import forked, tiny
from tests.test_docs import DOCS, blocks

# The first holds no example, the second hours of runs, and the third has test_benchmarks.py.
WITHOUT_ONE = ("design", "results", "benchmarks")
PAGES = [
    page
    for page in sorted(DOCS.glob("*.md"))
    if page.stem not in WITHOUT_ONE and page.read_text().split("```")[1].startswith("sh")
]
SHORT = (
    *("train.epochs=2", "train.limit=16", "data.batch_size=8", "data.workers=0"),
    *("eval.limit=16", "eval.gradient_limit=0", "attack.limit=2"),
)
NETWORK = """
from torch import nn

def Net(num_classes=10, width=8):
    layers = nn.Conv2d(3, width, 3, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(width, num_classes))
"""


@pytest.fixture
def users_files():
    """Whatever the examples take a user to have."""
    generator = np.random.default_rng(0)
    for name in imagenet_classes()[:2]:
        Path("val", name).mkdir(parents=True)
        for number in range(20):
            pixels = generator.integers(256, size=(96, 96, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"val/{name}/{number}.png")
    for other in ("photos", "scenes", "imagenette"):
        Path(other).symlink_to("val")
    Path("mine.yaml").write_text("data: {path: val}\nmodel: {name: mobilenetv1_005}")
    Path("my_net.py").write_text(NETWORK)
    network = load_classifier("my_net.py:Net", size=96, mean=[0], std=[1], args={"num_classes": 2})
    torch.save(network.backbone.state_dict(), "best.pth")


def short_for(command):
    """A band such as hp65 needs 96 pixels, the demo has its own size, and nothing is downloaded."""
    if "data.builtin" in command:
        return [*SHORT, "data.path=val"]
    return [*SHORT, *["data.size=96"] * ("data.path" in command or "yaml" in command)]


def outcome_of(words):
    """Lightning starts further processes by repeating the program, which a fork cannot offer."""
    if any(word.startswith("trainer.devices=") for word in words):
        done = tiny.run(*words)
        return done.returncode, done.stdout + done.stderr
    return forked.run("lightning_freq.cli", words, Path("log")), Path("log").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_first_commands_of_a_page_do_what_it_says(page, request):
    example = blocks(page, "sh")[0].replace("\\\n", "")
    if "resnet18.a1_in1k" in example:
        request.getfixturevalue("resnet18")
    if "model.checkpoint=runs/mine" in example:
        train(load_config(*SHORT, "data.path=val", "model.name=sprintnet_2", "out=runs/mine"))
    commands = [line for line in example.splitlines() if line.startswith("lightning-freq ")]
    assert commands
    for command in commands:
        words, refusal = shlex.split(command, comments=True)[1:], command.partition("# stops: ")[2]
        first = next((i for i, word in enumerate(words) if "=" in word), len(words))
        words[first:first] = short_for(command)
        status, said = outcome_of(words)
        assert (status, refusal in said) == (2 if refusal else 0, True), said
        if not refusal and words[0] != "check":
            assert Path(said.rpartition("Report: ")[2].splitlines()[0]).is_file(), said

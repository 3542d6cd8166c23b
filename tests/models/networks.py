import re
import runpy
import shlex
import shutil
from pathlib import Path

import torch

from lightning_freq import load_config
from lightning_freq.commands.inputs import load_model

UNCHANGED = {"mean": [0], "std": [1]}


def own_file(folder="."):
    Path(folder).mkdir(exist_ok=True)
    return Path(shutil.copy(Path(__file__).with_name("own_network.py"), Path(folder) / "net.py"))


def own_network(seed=0, **arguments):
    """Built without the product, and with BatchNorm statistics that matter."""
    torch.manual_seed(seed)
    network = runpy.run_path(str(own_file()))["Net"](**arguments)
    Path("imported").unlink()
    with torch.no_grad():
        network(torch.rand(4, arguments.get("channels", 3), 16, 16) * 3)
    return network.eval()


def pasted(refusal, *settings):
    """The classifier for each choice that a refusal offers, which is the same from Python."""
    choices = re.findall(r"(?m)^  (\S.*?)  \(in Python, (.*?)\): ", str(refusal.value))
    assert choices
    found = {}
    for typed, keywords in choices:
        typed, keywords = (text.replace("…", "0.25") for text in (typed, keywords))
        config = load_config(*settings, *shlex.split(typed))
        for key, value in eval(f"dict({keywords})").items():
            ours = getattr(config.model, key)
            assert value.items() <= ours.items() if key == "args" else ours in (value, [value])
        found[typed] = load_model(config)
    return found


def images(count=3, size=16, channels=3):
    return torch.rand(count, channels, size, size, generator=torch.Generator().manual_seed(1))

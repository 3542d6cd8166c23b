"""`exported:FILE`: a program saved by `torch.export.save` or `torch.jit.save`.

Both count as code. `torch.export.load` unpickles parts of its archive without restriction and
loads any compiled library in it, and a TorchScript file runs its own methods as it is loaded.
"""

import hashlib
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map_only

from lightning_freq.errors import InputError
from lightning_freq.models.classifier import Classifier, ModelSpec, probe_images
from lightning_freq.models.providers.base import Loader, Options, loading

PREFIX = "exported:"


def program_kind(path: Path) -> str | None:
    """The format of an exported program, from the names in its archive. None for other files."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile:
        return None
    if members & {"archive_format", "serialized_exported_program.json"}:
        return "torch.export"
    return "TorchScript" if "constants.pkl" in members else None


class Exported(Loader):
    knows_input = False
    trainable = False
    channels_last = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._path = Path(name.removeprefix(PREFIX)).expanduser()
        if not self._path.is_file():
            raise InputError(f'model "{name}": there is no file {self._path}.')

    @staticmethod
    def takes(name: str) -> bool:
        return name.startswith(PREFIX)

    def build(self, options: Options) -> nn.Module:
        if options.args:
            raise InputError(f'model "{self.name}" is already built, and takes no model.args.')
        kind = program_kind(self._path)
        if kind is None:
            raise InputError(
                f"{self._path} is neither a torch.export program nor TorchScript. For weights, "
                "give model.checkpoint=FILE, and their architecture as model.name."
            )
        with loading(self.name), self._path.open("rb") as file:
            if kind == "TorchScript":
                return torch.jit.load(file, map_location="cpu").eval()
            return _Program(torch.export.load(file))

    def describe(self, backbone: nn.Module, size: int | None) -> ModelSpec:
        if isinstance(backbone, _Program) and backbone.size:
            size = backbone.size
        spec = super().describe(backbone, size)
        classifier = Classifier(backbone, spec)
        images = probe_images(classifier, spec.size)
        with torch.no_grad():
            first = classifier(images)[0]
            images[1] = 0
            again = classifier(images)[0]
        if not torch.allclose(first, again, rtol=1e-3, atol=1e-4):
            raise InputError(
                f"{self._path} gave one image two results, so it seems to have been saved in "
                "training mode. Call the network's eval(), and export it again."
            )
        return spec

    def short_name(self) -> str:
        return PREFIX + self._path.name

    def digest(self) -> str:
        return hashlib.sha256(self._path.read_bytes()).hexdigest()[:10]


class _Program(nn.Module):
    """Feeds any number of images to a program that was exported for certain batch sizes."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self._device = torch.device("cpu")
        self.graph = move_to_device_pass(program, self._device).module()
        (name,) = program.graph_signature.user_inputs
        (node,) = (node for node in program.graph.nodes if node.name == name)
        batch, *_, width = node.meta["val"].shape
        self.size = width if isinstance(width, int) else None
        self.fewest = self.most = batch
        if not isinstance(batch, int):
            bounds = program.range_constraints[batch.node.expr]
            self.fewest, self.most = int(bounds.lower), int(min(bounds.upper, 2**31))

    def train(self, mode: bool = True) -> Self:
        """The mode was fixed by the export, and the graph refuses to be asked."""
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        if images.device != self._device:
            # The graph names the device of its export wherever it makes a tensor.
            for node in self.graph.graph.nodes:
                node.args, node.kwargs = tree_map_only(
                    torch.device, lambda _: images.device, (node.args, node.kwargs)
                )
            self.graph.recompile()
            self._device = images.device
        parts = []
        for part in images.split(self.most):
            padding = part.new_zeros(max(0, self.fewest - len(part)), *part.shape[1:])
            parts.append(self.graph(torch.cat([part, padding]))[: len(part)])
        return torch.cat(parts)

"""`FILE.py:FACTORY`: a function or class of the user's that builds a network."""

from torch import nn

from lightning_freq.errors import InputError
from lightning_freq.models.providers.base import Loader, Options
from lightning_freq.models.user_code import Factory, is_factory


class UserCode(Loader):
    knows_input = False
    channels_last = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._factory = Factory(name, "model")

    @staticmethod
    def takes(name: str) -> bool:
        return is_factory(name)

    def build(self, options: Options) -> nn.Module:
        counts = {"num_classes": options.outputs, "n_classes": options.outputs}
        backbone = self._factory.build(options.args, counts if options.outputs else None)
        if not isinstance(backbone, nn.Module):
            raise InputError(
                f'model "{self.name}" returned a {type(backbone).__name__}: expected an nn.Module.'
            )
        if isinstance(backbone, nn.DataParallel):
            backbone = backbone.module
        return backbone.cpu()

    def short_name(self) -> str:
        return f"{self._factory.path.name}:{self._factory.identity}"

    def digest(self) -> str:
        return self._factory.digest()

    def identity(self) -> str:
        return self._factory.identity

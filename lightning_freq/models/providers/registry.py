"""Every source of models. The first that takes a name loads it."""

from lightning_freq.models.providers.base import Loader
from lightning_freq.models.providers.exported import Exported
from lightning_freq.models.providers.python_file import UserCode
from lightning_freq.models.providers.sprintnet import SprintNets
from lightning_freq.models.providers.timm import Timm
from lightning_freq.models.providers.torchvision import Torchvision
from lightning_freq.models.providers.transformers import Transformers
from lightning_freq.models.user_code import check_named_by_user

LOADERS: tuple[type[Loader], ...] = (
    Exported,
    UserCode,
    Torchvision,
    Transformers,
    SprintNets,
    Timm,
)


def loader_for(name: str) -> Loader:
    check_named_by_user(name)
    return next(loader for loader in LOADERS if loader.takes(name))(name)

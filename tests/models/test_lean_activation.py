import pytest
import timm
import torch

from lightning_freq.models.providers.timm import create_backbone


def one_step(model, device, mixed):
    """The gradients, and the bytes that were stored to compute them."""
    stored = {}

    def note(tensor):
        stored[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    pixels = torch.randn(4, 3, 96, 96, generator=torch.Generator().manual_seed(0)).to(device)
    model.to(device)
    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast(device, torch.bfloat16, enabled=mixed),
    ):
        loss = model(pixels).float().square().mean()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        return torch.autograd.grad(loss, list(model.parameters())), sum(stored.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mobilenet_stores_less_than_timms_for_the_very_same_gradients(device):
    ours = create_backbone("mobilenetv1_100", outputs=2)
    for layer in ours.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(layer.weight, 4)  # So that some values pass 6.
    plain = timm.create_model("mobilenetv1_100", num_classes=2)
    plain.load_state_dict(ours.state_dict())
    gradients, stored = one_step(ours, device, device == "cuda")
    expected, stored_by_timm = one_step(plain, device, device == "cuda")
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert stored < 0.8 * stored_by_timm

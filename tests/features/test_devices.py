"""Training steps that run as CUDA graphs, and the automatic choice of precision."""

import copy

import pytest
import torch

from histoslam.utils.devices import CudaGraphStep, create_adam_optimizer, resolve_precision

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device_name", DEVICES)
def test_replayed_steps_match_an_eager_loop_on_the_cpu(device_name):
    torch.manual_seed(0)
    reference_network = torch.nn.Linear(5, 2)
    batches = torch.randn(12, 8, 5)
    device = torch.device(device_name)
    network = copy.deepcopy(reference_network).to(device)

    def make_step(model, optimizer):
        def step(batch):
            optimizer.zero_grad()
            loss = (model(batch) - batch[:, :2]).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    reference_step = make_step(reference_network, torch.optim.Adam(reference_network.parameters(), lr=0.1))
    optimizer = create_adam_optimizer(network.parameters(), device, lr=0.1)
    graph_step = CudaGraphStep(make_step(network, optimizer), device)
    for batch in batches:
        assert graph_step(batch).item() == pytest.approx(reference_step(batch).item(), rel=1e-3)


@pytest.mark.parametrize("device_name", DEVICES)
def test_replayed_step_samples_from_the_current_seed(device_name):
    graph_step = CudaGraphStep(torch.randn_like, torch.device(device_name))
    for seed in range(8):
        torch.manual_seed(seed)
        noise = graph_step(torch.zeros(4)).tolist()
        torch.manual_seed(seed)
        assert noise == torch.randn(4, device=device_name).tolist()


@pytest.mark.parametrize("is_supported", [True, False])
def test_auto_precision_is_bfloat16_only_with_native_support(monkeypatch, is_supported):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_supported)
    assert (resolve_precision(torch.device("cpu"), "auto") == "bfloat16") == is_supported
    assert resolve_precision(torch.device("cpu"), "float32") == "float32"

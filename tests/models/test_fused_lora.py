"""Compare the fused LoRA layer with PEFT's implementation."""

import copy

import peft
import pytest
import torch
from torch import nn

from dscompat.models.tuning import fused_lora


def build_model_pair(bias=False, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 2, "lora_alpha": 6, "target_modules": ["0"], "init_lora_weights": False} | settings
    )
    unfused = peft.get_peft_model(nn.Sequential(nn.Linear(5, 7, bias=bias)), config)
    fused = copy.deepcopy(unfused)
    fused_lora.install_fused_forward([fused])
    return unfused, fused


def run_forward_backward(model):
    torch.manual_seed(1)
    inputs = torch.randn(3, 2, 5).transpose(0, 1).requires_grad_()
    output = model(inputs)
    output.backward(torch.randn_like(output))
    return output, inputs.grad, {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("settings", [{}, {"bias": True}, {"use_rslora": True}], ids=str)
def test_fused_layer_matches_peft_output_and_gradients(settings):
    unfused, fused = map(run_forward_backward, build_model_pair(**settings))
    assert "FusedLoraLinear" in fused[0].grad_fn.name()
    torch.testing.assert_close(fused, unfused, atol=1e-5, rtol=0)


def unfreeze_base(model):
    model.requires_grad_()


def disable_adapter(model):
    model.base_model.disable_adapter_layers()


def merge_adapter(model):
    model.merge_adapter()


def add_second_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    ("settings", "mutate"),
    [({"lora_dropout": 0.5}, None), ({"use_dora": True}, None), ({"lora_bias": True, "bias": True}, None)]
    + [({}, mutate) for mutate in (unfreeze_base, disable_adapter, merge_adapter, add_second_adapter)],
)
def test_unsupported_configuration_falls_back_to_peft(settings, mutate):
    models = build_model_pair(**settings)
    if mutate:
        for model in models:
            mutate(model)
    unfused, fused = map(run_forward_backward, models)
    assert "FusedLoraLinear" not in fused[0].grad_fn.name()
    torch.testing.assert_close(fused, unfused, atol=0, rtol=0)

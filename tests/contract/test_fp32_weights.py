"""Tests of the weights that a 16-bit model keeps in fp32, compared with plain PyTorch with fp32 master weights."""

import pytest
import torch
import torch.distributed as dist

import dscompat
from tests import ranks

transformers = pytest.importorskip("transformers", minversion="4.57")  # 4.47 keeps no weights in fp32 under bf16
LEARNING_RATE = 2.0**-16  # small enough that 16-bit rounding would erase every update of the router
ROUTER, BIAS = "gate.weight", "gate.bias_of_scores"


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(3, 4))
        self.scale = torch.nn.Parameter(torch.empty(3, dtype=torch.float32))
        self.register_buffer("bias_of_scores", torch.empty(3))

    def forward(self, hidden):
        return (hidden.float() @ self.weight.t() + self.bias_of_scores) * self.scale


class RoutedConfig(transformers.PretrainedConfig):
    model_type = "routed"


class RoutedModel(transformers.PreTrainedModel):
    """A model whose forward fails or differs unless the two listed tensors and the fp32-declared `scale` are fp32."""

    config_class = RoutedConfig
    _keep_in_fp32_modules_strict = (ROUTER, BIAS)

    def __init__(self, config):
        super().__init__(config)
        self.embedding = torch.nn.Embedding(8, 4)
        self.gate = Router()
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, ids):
        return self.gate(self.embedding(ids)).square().mean()


@pytest.fixture
def model_directory(tmp_path):
    torch.manual_seed(0)
    model = RoutedModel(RoutedConfig())
    for tensor in model.state_dict().values():
        tensor.uniform_(1, 2)
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load_model(model_directory):
    return RoutedModel.from_pretrained(model_directory, dtype=torch.bfloat16)


def create_engine(model_directory, stage, **options):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    with dscompat.zero_init(config):
        model = load_model(model_directory)
    if options.get("trainable", True):
        options["optimizer"] = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    return dscompat.initialize(model, config | {"gradient_clipping": 0}, **options)


def create_input_ids(rank):
    return torch.arange(4) + 4 * rank


def check_fp32_weights(model_directory, stage):
    oracle = load_model(model_directory)
    initial_state = {name: tensor.clone() for name, tensor in oracle.state_dict().items()}
    assert [initial_state[name].dtype for name in (ROUTER, BIAS, "gate.scale")] == [torch.float32] * 3
    ids = create_input_ids(dist.get_rank())
    assert create_engine(model_directory, stage, trainable=False)(ids) == oracle(ids)

    engine = create_engine(model_directory, stage, keep_resident=stage == 3).train()
    assert engine(ids) == oracle(ids)
    optimizer = torch.optim.SGD(oracle.gate.parameters(), lr=LEARNING_RATE)
    for _ in range(2):
        engine.backward(engine(ids))
        engine.step()
        optimizer.zero_grad()
        (oracle(create_input_ids(0)) / 2 + oracle(create_input_ids(1)) / 2).backward()
        optimizer.step()
    engine.save_checkpoint(model_directory.parent / "checkpoint")
    resumed = create_engine(model_directory, 3 if stage < 3 else 2)
    resumed.load_checkpoint(model_directory.parent / "checkpoint")
    assert resumed(ids) == engine(ids)

    if (state := dscompat.full_state_dict(engine)) is not None:
        assert torch.equal(state[BIAS], initial_state[BIAS])
        for name in (ROUTER, "gate.scale"):
            expected_update = oracle.get_parameter(name).detach() - initial_state[name]
            torch.testing.assert_close(state[name] - initial_state[name], expected_update, rtol=0.02, atol=0)

    with dscompat.gather_params(engine.module.gate, modifier_rank=0):
        engine.module.gate.scale.data.zero_()
    assert engine(ids) == 0


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_fp32_weights_keep_dtype_through_steps_checkpoints_and_writes(stage, model_directory):
    ranks.run(2, check_fp32_weights, model_directory, stage)

"""Take one optimizer step with ZeRO-2 and gradient accumulation, and compare it with plain PyTorch.

It does not import dscompat. On DeepSpeed 0.17.6 to 0.18.2, only the last command gives PyTorch's result:

    pip install deepspeed==0.18.2
    torchrun --nproc-per-node 2 examples/wrong_gradients.py
    dscompat run -- torchrun --nproc-per-node 2 examples/wrong_gradients.py

On a CPU, DeepSpeed without dscompat needs a C++ compiler, and its first start takes about a minute.
"""

import copy

import deepspeed
import torch
import torch.distributed as dist

MICRO_BATCH_COUNT = 4
MICRO_BATCH_SIZE = 8

deepspeed.init_distributed()
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
reference = copy.deepcopy(model)
inputs = torch.randn(dist.get_world_size(), MICRO_BATCH_COUNT, MICRO_BATCH_SIZE, 16)

# Plain PyTorch: the full batch in one pass.
reference(inputs).square().mean().backward()
expected_norm = torch.nn.utils.parameters_to_vector(param.grad for param in reference.parameters()).norm()
torch.optim.SGD(reference.parameters(), lr=1.0).step()

# DeepSpeed: the same batch, split over the ranks and the micro-batches.
config = {
    "train_micro_batch_size_per_gpu": MICRO_BATCH_SIZE,
    "gradient_accumulation_steps": MICRO_BATCH_COUNT,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for micro_batch in inputs[dist.get_rank()]:
    engine.backward(engine(micro_batch.to(engine.device)).square().mean())
    engine.step()

if dist.get_rank() == 0:
    difference = (model.weight.cpu() - reference.weight).abs().max()
    print(f"gradient norm: PyTorch {expected_norm:.4f}, DeepSpeed {engine.get_global_grad_norm():.4f}")
    print(f"largest difference in the weights: {difference:.6f}")
dist.destroy_process_group()

"""The model, optimizer and data of a case, in plain PyTorch."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.search.muon import Muon

VOCAB_SIZE, WIDTH = 11, 9  # odd, so that shards are padded
IS_FROZEN = {
    "none": lambda name: False,
    "base": lambda name: ".down." not in name and ".up." not in name,
    "weights": lambda name: name.endswith("weight"),
    "embedding": lambda name: name.startswith(("embed", "blocks.0")),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.base = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down, self.up = nn.Linear(WIDTH, 3, bias=False), nn.Linear(3, WIDTH)

    def forward(self, hidden, adapter):
        normed = self.norm(hidden)
        branch_output = self.base(normed) + self.up(self.down(normed)) if adapter else self.base(normed)
        return hidden + torch.tanh(branch_output)


class Mixture(nn.Module):
    """A mixture of experts that routes all rows of a rank to one expert, selected by the first token."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 1)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, hidden, first_token):
        return hidden + self.gate(hidden).sigmoid() * self.experts[first_token % 3](hidden).tanh()


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.embed = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.mixture = Mixture() if case.experts else None
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        if case.tied:
            self.head.weight = self.embed.weight
        for name, param in self.named_parameters():
            param.requires_grad_(not IS_FROZEN[case.frozen](name))

    def forward(self, tokens, targets, adapters=(True, True)):
        case, hidden = self.case, self.embed(tokens)
        if case.checkpointing == "reentrant" and torch.is_grad_enabled():
            hidden.requires_grad_()  # as `enable_input_require_grads` does
        for index in (0, 1, 0) if case.repeated_block else (0, 1):
            block = self.blocks[index]
            if case.checkpointing != "none" and self.training and torch.is_grad_enabled():
                hidden = checkpoint(block, hidden, adapters[index], use_reentrant=case.checkpointing == "reentrant")
            else:
                hidden = block(hidden, adapters[index])
        if targets is None:
            raise MemoryError("injected failure")
        if case.experts:
            hidden = self.mixture(hidden, int(tokens[0, 0]))
        logits = self.head(hidden) if case.head == "called" else hidden @ self.head.weight.T
        return {"loss": compute_output_loss(logits, targets), "logits": logits} if case.returns_loss else logits


def compute_output_loss(output, targets):
    if isinstance(output, dict):
        return output["loss"]
    return nn.functional.cross_entropy(output.float().flatten(0, 1), targets.flatten())


def fill_parameter(param, seed):
    """Fill `param` with values that are exact in 16 bits, so that every precision starts from the same weights."""
    param.data.copy_(torch.randint(-24, 25, param.shape, generator=torch.Generator().manual_seed(seed)) / 64)


def create_state(seed):
    """Return values for a block's `up` layer."""
    state = {"weight": torch.empty(WIDTH, 3), "bias": torch.empty(WIDTH)}
    for value in state.values():
        fill_parameter(value, seed)
    return state


def create_optimizer(case, model):
    if case.optimizer == "muon":
        return Muon(model)
    trainable = [param for param in model.parameters() if param.requires_grad]
    frozen = [param for param in model.parameters() if not param.requires_grad]
    groups = [{"params": trainable}]
    if case.groups != "one":
        groups = [{"params": trainable[1:]}, {"params": trainable[:1], "lr": 0.05, "weight_decay": 0.1}]
    if case.groups == "with_frozen":
        groups = [{"params": frozen[:1], "lr": 0.0}, {"params": trainable[1:] + frozen[1:]}, groups[1]]
    if case.optimizer == "adam":  # a large epsilon, because Adam is otherwise invariant to the gradient scale
        return torch.optim.AdamW(groups, lr=0.1, eps=0.3, weight_decay=0.0)
    return torch.optim.SGD(groups, lr=0.4, momentum=0.5 * (case.optimizer == "momentum"))


def create_batch(batch_index, rank):
    generator = torch.Generator().manual_seed(100 * batch_index + rank)
    return torch.randint(VOCAB_SIZE, (2, 2, 4), generator=generator).unbind()

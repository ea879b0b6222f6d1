"""Build a tiny tool-calling model with Qwen's chat template. Each tool call is a single high-probability token."""

import json

import torch
import transformers

from tests.data import chat

END = "<|im_end|>"


def format_tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int):
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


CALLS = [format_tool_call("add", a=1, b=2), format_tool_call("add", a=1, b="x"), format_tool_call("count")]


def save_model(directory, seed=0, **size_overrides):
    tokenizer = chat.build_tokenizer("qwen2_5")
    tokenizer.add_tokens(CALLS)
    tokenizer.eos_token = END
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= size_overrides
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=4096, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    generator = torch.Generator().manual_seed(seed)
    # The tokenizer would merge most runs of these letters, so re-encoding the decoded text changes the ids.
    likely_ids = tokenizer.convert_tokens_to_ids([*CALLS, *"ais", END])
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
        model.model.embed_tokens.weight[:, 0] = 2  # so that the first column of the head acts as a bias
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[likely_ids, 0] = torch.tensor([2.95, 2.85, 2.95, 3.1, 3.1, 3.1, 3.15])
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)

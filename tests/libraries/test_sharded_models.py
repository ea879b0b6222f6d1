"""Test transformers and PEFT on sharded weights, with and without each repair."""

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import unwrapped_training
from dscompat.shims.patching import registry
from tests import ranks
from tests.contract import models as contract_models
from tests.gradients import repairs
from tests.tiers import mark_slow
from tests.trainers import runs

pytestmark = pytest.mark.ranks


def load_bert(directory):
    import transformers

    reference = transformers.AutoModel.from_pretrained(directory)

    def load_sharded():
        with registry.load_deepspeed().zero.Init(dtype=torch.float32):
            return transformers.AutoModel.from_pretrained(directory), transformers.AutoModel.from_config(
                reference.config
            )

    error_pattern = "index 0 is out of bounds" if transformers.__version__ >= "5" else "Cannot copy out of meta tensor"
    with (
        registry.restrict_repairs(repairs.list_fault_ids_except("init-writes-shards")),
        pytest.raises(Exception, match=error_pattern),
    ):
        load_sharded()
    loaded, initialized = load_sharded()
    assert loaded.embeddings.word_embeddings.weight.numel() == 0
    with dscompat.gather_params([*loaded.parameters(), *initialized.parameters()]):
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict())
        embedding_weight = initialized.embeddings.word_embeddings.weight
        assert not embedding_weight[0].any()
        assert embedding_weight[1:].std().item() == pytest.approx(reference.config.initializer_range, rel=0.2)


@pytest.mark.parametrize("cell", [None, *mark_slow(["0.16.3", "0.16.3+transformers-4.57"])])
def test_bert_loads_and_initializes_inside_zero_init(cell, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=30, **sizes)).save_pretrained(tmp_path)
    ranks.run(2, load_bert, tmp_path, cell=cell)


def generate_with_unequal_lengths(directory):
    import transformers

    def count_forwards_per_rank():
        model, prompt, length = (
            transformers.AutoModelForCausalLM.from_pretrained(directory),
            contract_models.create_tokens() + 6,
            2,
        )
        settings = {"max_new_tokens": length + 2 * dist.get_rank(), "do_sample": False, "eos_token_id": None}
        expected, calls = model.generate(prompt, **settings), []
        engine = unwrapped_training.initialize_engine(
            model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
        )
        engine.eval()
        model.register_forward_hook(lambda *_: calls.append(1))
        assert torch.equal(model.generate(prompt, **settings), expected)
        forward_count = len(calls)
        with torch.no_grad():  # or the other rank would hang
            for _ in range(length + 2 - forward_count):
                engine.module(prompt)
        counts = [None, None]
        dist.all_gather_object(counts, forward_count)
        return counts

    with registry.restrict_repairs(repairs.list_fault_ids_except("generate-ends-apart")):
        assert count_forwards_per_rank() == [2, 4]
    assert count_forwards_per_rank() == [4, 4]


def test_generate_synchronizes_ranks_with_unequal_lengths(models):
    ranks.run(2, generate_with_unequal_lengths, models())


def save_adapter(model_directory, directory):
    import peft
    import safetensors.torch
    import transformers

    def save_and_read_head(name):
        base = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
        head = base.lm_head.weight.detach().clone()
        model = peft.get_peft_model(base, runs.make_lora_config(modules_to_save=["embed_tokens", "lm_head"]))
        engine = unwrapped_training.initialize_engine(
            model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
        )
        state = engine._zero3_consolidated_16bit_state_dict()  # as transformers' Trainer does
        if dist.get_rank() == 0:
            model.save_pretrained(directory / name, state_dict=state)
        dist.barrier()
        tensors = safetensors.torch.load_file(directory / name / "adapter_model.safetensors")
        return tensors["base_model.model.lm_head.weight"], head

    with registry.restrict_repairs(repairs.list_fault_ids_except("adapter-saved-empty")):
        assert save_and_read_head("bare")[0].numel() == 0
    assert torch.equal(*save_and_read_head("repaired"))


def test_modules_to_save_are_saved_on_peft_0_15(models, tmp_path):
    ranks.run(2, save_adapter, models(), tmp_path, cell="0.16.3+peft-0.15.0+trl-0.13.0")


@pytest.mark.parametrize("method", ["dpo", *mark_slow(["sft"])])
def test_zero3_with_norm_in_modules_to_save_matches_zero0(method, models, tmp_path):
    def train(stage, cell):
        settings = {"adapter": {"modules_to_save": ["norm"]}, "deepspeed": runs.make_zero_config(stage)}
        return ranks.run(2, runs.train, method, models(), tmp_path / str(stage), cell=cell, **settings)

    runs.assert_same_result(train(0, None), train(3, "0.19.2"))


@pytest.mark.parametrize("cell", ["0.16.3", *mark_slow(["0.18.3", None])])
@pytest.mark.parametrize("method", ["dpo", *mark_slow(["sft", "grpo", "ppo"])])
def test_hpz_training_matches_zero0(method, cell, models, tmp_path):
    def train(name, config):
        return ranks.run(2, runs.train, method, models(), tmp_path / name, cell=cell, deepspeed=config)

    runs.assert_same_result(
        train("plain", runs.make_zero_config(0)), train("hpz", runs.make_zero_config(3, zero_hpz_partition_size=2))
    )


def train_lora_with_non_reentrant_checkpointing():
    import peft
    import transformers

    def build_lora_model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=contract_models.VOCAB_SIZE, **sizes))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return peft.get_peft_model(model, runs.make_lora_config(init_lora_weights=False)).train()

    model, reference_model = build_lora_model(), build_lora_model().to(contract_models.create_tokens().device)
    engine = unwrapped_training.initialize_engine(
        model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
    )
    for seed in range(3):
        engine.backward(engine(contract_models.create_tokens(seed), labels=contract_models.create_tokens(seed)).loss)
        engine.step()
        reference_model(contract_models.create_tokens(seed), labels=contract_models.create_tokens(seed)).loss.backward()
        contract_models.create_sgd(reference_model).step()
        reference_model.zero_grad()
    contract_models.assert_same_weights(engine, reference_model)


@pytest.mark.parametrize("cell", ["0.16.3", "0.19.2", *mark_slow(["0.14.5", None])])
def test_lora_with_non_reentrant_checkpointing_matches_pytorch(cell):
    ranks.run(2, train_lora_with_non_reentrant_checkpointing, cell=cell)

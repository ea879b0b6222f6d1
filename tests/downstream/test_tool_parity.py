"""Run each recipe with its tool and with dscompat, and compare the tokens and the losses of three steps.

`tox -e llamafactory-today,swift-today` installs the tools. The tokenizer is SmolLM2's, from the Hub.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from dscompat.cli.train.dry_run import DryRun
from dscompat.config.methods import GRPOConfig
from dscompat.data.tokenization import named_templates
from dscompat.objectives.grpo import decoupled_advantages, group_advantages
from dscompat.recipes.swift import keys
from dscompat.rewards import builtin
from tests import forked, tiny
from tests.cli.resolution import resolve_command
from tests.rewards.test_builtin import COMPLETIONS, SOLUTIONS

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFERENCE_EXAMPLES = [
    ("Name a colour.", "Blue is one.", "No."),
    ("What is 2 + 3?", "It is 5\n<tool_call>\nadd\n</tool_call>", "I think that it is seven, or so."),
    ("Say hello in French, please.", "Bonjour !", "Hallo"),
    ("Why?", "Because the sky scatters light.", "Because."),
]
HISTORY = ("Hi.", "Hello there.")
TRAINING_SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "logging_steps": 1,
}
TRAINING_SETTINGS |= {
    "learning_rate": 0.003,
    "use_cpu": True,
    "report_to": "none",
    "save_steps": 3,
    "dataloader_num_workers": 0,
}
LLAMAFACTORY_CASES = {
    "sft": {"stage": "sft"},
    "sft, last answer": {"stage": "sft", "mask_history": True},
    "sft, with prompt": {"stage": "sft", "train_on_prompt": True},
    "sft, dft": {"stage": "sft", "use_dft_loss": True},
    "sft, eaft": {"stage": "sft", "use_eaft_loss": True, "eaft_alpha": 2},
    "sft, asft": {"stage": "sft", "use_asft_loss": True, "asft_alpha": 1},
    "sft, pissa": {"stage": "sft", "finetuning_type": "lora", "pissa_init": True, "pissa_iter": -1},
    "sft, freeze": {"stage": "sft", "finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "sft, llama pro": {"stage": "sft", "finetuning_type": "freeze", "use_llama_pro": True},
    "dpo": {"stage": "dpo", "pref_ftx": 0.2},
    "orpo": {"stage": "dpo", "pref_loss": "orpo"},
    "simpo": {"stage": "dpo", "pref_loss": "simpo"},
    "kto": {"stage": "kto"},
}
SWIFT_CASES = {
    "sft": {},
    "sft, last answer": {"loss_scale": "last_round"},
    "sft, freeze": {"freeze_parameters_ratio": 0.499, "trainable_parameters": "model.embed_tokens"},
    "sft, tool calls": {"loss_scale": "hermes"},
    "sft, yarn": {"rope_scaling": '{"rope_type": "yarn"}', "max_model_len": 8000},
    "dpo": {"rlhf_type": "dpo", "rpo_alpha": 0.2},
    "mpo": {"rlhf_type": "dpo", "loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 2, 0.1]},
    "orpo": {"rlhf_type": "orpo"},
    "simpo": {"rlhf_type": "simpo"},
    "cpo": {"rlhf_type": "cpo"},
    "kto": {"rlhf_type": "kto"},
    "rm": {"rlhf_type": "rm"},
    "gkd": {"rlhf_type": "gkd", "lmbda": 0, "temperature": 2},
}


def save_model(directory, seed=0, auto_class=transformers.AutoModelForCausalLM):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "eos_token_id": 2}
    torch.manual_seed(seed)
    labels = {} if auto_class is transformers.AutoModelForCausalLM else {"num_labels": 1}
    model = auto_class.from_config(transformers.LlamaConfig(**sizes, **tokens, **labels, initializer_range=0.2))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def build_llamafactory_recipe(case, directory):
    stage = case["stage"]
    rows = []
    for index, (question, chosen, rejected) in enumerate(PREFERENCE_EXAMPLES):
        answers = {"dpo": {"chosen": chosen, "rejected": rejected}, "kto": {"output": chosen, "label": index % 2 == 0}}
        rows.append(
            {"instruction": question, "history": [HISTORY][: index % 2], **answers.get(stage, {"output": chosen})}
        )
    columns = {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"kto_tag": "label"}}.get(stage, {})
    entry = {"file_name": "rows.jsonl", "ranking": stage == "dpo", "columns": {"query": None, "history": "history"}}
    entry["columns"] |= {"prompt": "instruction"} | ({} if stage == "dpo" else {"response": "output"}) | columns
    tiny.write_rows(directory / "rows.jsonl", rows)
    (directory / "dataset_info.json").write_text(json.dumps({"rows": entry}))
    recipe = {"model_name_or_path": save_model(directory / "model"), "do_train": True, "finetuning_type": "full"}
    return recipe | {"dataset": "rows", "dataset_dir": str(directory), "template": "qwen", **TRAINING_SETTINGS, **case}


def build_swift_recipe(case, directory):
    method = case.get("rlhf_type", "sft")
    rows = []
    for index, (question, chosen, rejected) in enumerate(PREFERENCE_EXAMPLES):
        texts = [*HISTORY[: 2 * (index % 2)], question, chosen]
        row = {
            "messages": [
                {"role": ("user", "assistant")[position % 2], "content": text} for position, text in enumerate(texts)
            ]
        }
        extra_columns = {"sft": {}, "gkd": {}, "kto": {"label": index % 2 == 0}}
        rows.append(row | extra_columns.get(method, {"rejected_response": rejected}))
    auto_class = (
        transformers.AutoModelForSequenceClassification if method == "rm" else transformers.AutoModelForCausalLM
    )
    recipe = {
        "model": save_model(directory / "model", auto_class=auto_class),
        "model_type": "llama",
        "template": "chatml",
    }
    if method == "gkd":
        recipe |= {"teacher_model": save_model(directory / "teacher", seed=1), "teacher_model_type": "llama"}
    recipe |= {"dataset": tiny.write_rows(directory / "rows.jsonl", rows), "tuner_type": "full", "use_hf": True}
    return recipe | {"torch_dtype": "float32", "check_model": False, **TRAINING_SETTINGS, **case}


def run_recipes(tool, cases, build_recipe, root):
    """Run each case with `tool`, and return the recipe paths by case name."""
    if not find_spec(tool):
        pytest.skip(f"needs tox -e {tool}-today")
    recipe_paths = {}
    for index, (name, case) in enumerate(cases.items()):
        directory = root / str(index)
        directory.mkdir()
        recipe_paths[name] = directory / "recipe.json"
        recipe_paths[name].write_text(
            json.dumps(build_recipe(case, directory) | {"output_dir": str(directory / "tool_output")})
        )
    command = [sys.executable, Path(__file__).with_name("run_tool.py"), tool, *recipe_paths.values()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-4000:]
    return recipe_paths


@pytest.fixture(scope="module")
def llamafactory_recipes(tmp_path_factory):
    return run_recipes(
        "llamafactory", LLAMAFACTORY_CASES, build_llamafactory_recipe, tmp_path_factory.mktemp("factory")
    )


@pytest.fixture(scope="module")
def swift_recipes(tmp_path_factory):
    return run_recipes("swift", SWIFT_CASES, build_swift_recipe, tmp_path_factory.mktemp("swift"))


def assert_same_tokens_and_losses(recipe_path):
    dataset = DryRun(
        *resolve_command(f"{recipe_path} --output_dir {recipe_path.parent / 'dscompat_output'}"), ranks=1
    )._datasets.train
    sequences = [sample.prompt + answer.ids for sample in dataset for answer in sample.completions]
    tool_sequences = json.loads(recipe_path.with_suffix(".tokens").read_text())
    decode = transformers.AutoTokenizer.from_pretrained(TOKENIZER).decode
    assert sequences
    for ids in sequences:  # the tool pads with the end-of-turn token
        padding = [[2] * (len(row) - len(ids)) for row in tool_sequences]
        has_match = any(row in (ids + pad, pad + ids) for row, pad in zip(tool_sequences, padding, strict=True))
        assert has_match, (decode(ids), [decode(row) for row in tool_sequences[:8]])

    forked.train(recipe_path, output_dir=recipe_path.parent / "dscompat_output")
    state = json.loads(next(recipe_path.parent.glob("tool_output/**/checkpoint-3/trainer_state.json")).read_text())
    expected = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    actual = [entry["loss"] for entry in forked.read_metrics(recipe_path.parent / "dscompat_output")]
    # LLaMA-Factory also counts each first token, which has no loss.
    if json.loads(recipe_path.read_text()).get("train_on_prompt"):
        expected = [loss * sum(map(len, sequences)) / sum(len(ids) - 1 for ids in sequences) for loss in expected]
    print(expected, actual)
    assert len(set(expected)) == 3
    assert actual == pytest.approx(expected, rel=2e-4, abs=1e-6)


@pytest.mark.ranks
@pytest.mark.parametrize("case", LLAMAFACTORY_CASES)
def test_recipe_matches_llamafactory(case, llamafactory_recipes):
    assert_same_tokens_and_losses(llamafactory_recipes[case])


@pytest.mark.ranks
@pytest.mark.parametrize("case", SWIFT_CASES)
def test_recipe_matches_swift(case, swift_recipes):
    assert_same_tokens_and_losses(swift_recipes[case])


CONVERSATION = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]


def render_named_template(name, system):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    named_templates.apply_named_template(name, tokenizer, model_type="llama", model_name="m")
    system_messages = [{"role": "system", "content": system}] if system else []
    return tokenizer.apply_chat_template(system_messages + CONVERSATION, tokenize=False)


@pytest.mark.skipif(not find_spec("llamafactory"), reason="needs tox -e llamafactory-today")
@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("name", sorted(named_templates.FORMATS.keys() - {"chatml_helpful", "empty", "swift_default"}))
def test_named_template_matches_llamafactory(name, system):
    from tests.downstream import run_tool

    run_tool.stub_torchaudio()
    from llamafactory.data.template import TEMPLATES

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    pairs = TEMPLATES[name].encode_multiturn(tokenizer, CONVERSATION, system)
    assert render_named_template(name, system) == tokenizer.decode(
        [token for pair in pairs for ids in pair for token in ids]
    )


@pytest.mark.skipif(not find_spec("swift"), reason="needs tox -e swift-today")
class TestSwiftParity:
    @pytest.mark.parametrize(
        ("baseline", "scale"),
        [*product(("mean", "rloo", "reinforce_plus_plus"), ("group", "batch", "none")), ("mean", "gdpo")],
    )
    def test_advantages_match(self, baseline, scale):
        from swift.rl_core.advantage import compute_advantages

        rewards, weights = torch.rand(3, 4, 2, generator=torch.Generator().manual_seed(0)), torch.tensor([1.0, 0.3])
        estimator = "grpo" if baseline == "mean" else baseline
        expected, _ = compute_advantages(rewards.view(-1, 2), weights, 4, estimator, scale)
        if scale == "gdpo":  # ms-swift adds 1e-8 to the standard deviations, where TRL and dscompat add 1e-4
            torch.testing.assert_close(decoupled_advantages(rewards, weights).view(-1), expected, atol=2e-3, rtol=0)
        else:
            actual = group_advantages(rewards @ weights, baseline=baseline, scale=scale)
            torch.testing.assert_close(actual.view(-1), expected)

    @pytest.mark.parametrize("name", ["default", "chatml", "qwen", "qwen2_5", "qwen3_nothinking", "llama3", "gemma"])
    def test_named_template_matches(self, name, tmp_path):
        from swift.model import get_processor
        from swift.template import get_template

        processor = get_processor(save_model(tmp_path), model_type="llama", use_hf=True)
        template = get_template(processor, template_type=name)
        template.set_mode("train")
        expected = processor.decode(template.encode({"messages": CONVERSATION})["input_ids"])
        actual = render_named_template(keys.RULES["template"].apply("template", name)["template"], None)
        for bos_token in ("<|begin_of_text|>", "<bos>"):
            expected = expected.replace(bos_token, processor.bos_token)
        assert actual.strip() == expected.strip()

    @pytest.mark.parametrize("name", ["accuracy", "format", "react_format", "cosine", "repetition"])
    def test_builtin_reward_matches(self, name):
        from swift.rewards import orms

        args = GRPOConfig(cosine_max_len=50)
        ids = [[1] * len(text) for text in COMPLETIONS]
        expected = orms[name](args=args)(COMPLETIONS, solution=SOLUTIONS, response_token_ids=ids)
        function = builtin.get_builtin_reward(name, args)
        inputs = {"completions": COMPLETIONS, "solution": SOLUTIONS, "completion_ids": ids}
        actual = function(**{key: value for key, value in inputs.items() if key in function.__code__.co_varnames})
        assert len(set(expected)) > 1
        assert actual == pytest.approx(expected)

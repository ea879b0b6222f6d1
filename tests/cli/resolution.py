"""Resolve a command line to its job and settings, without starting a run."""

import shlex

from dscompat.recipes import resolve
from dscompat.recipes.core import argument_parsing

NATIVE = "--method dpo --model m --dataset d.jsonl"
SWIFT = "--model m --dataset d.jsonl --rlhf_type"
TRL = "--model_name_or_path m --dataset_name org/set --method"
FACTORY = f"--model_name_or_path m --dataset {__file__} --stage"  # resolution checks only that the file exists


def resolve_command(line):
    return resolve.resolve_recipe(argument_parsing.read_layers(shlex.split(line)), lambda nproc: nproc or 1)


def resolve_settings(line):
    job, args = resolve_command(line)
    return vars(job) | vars(args)

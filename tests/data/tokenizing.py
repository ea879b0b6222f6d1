"""Tokenizing dataset arguments as a trainer's constructor does, without a model."""

from dscompat.trainers.setup.dataset_sources import parse_datasets
from dscompat.trainers.setup.datasets import Datasets


def build_datasets(train_dataset, eval_dataset, tokenizer, spec, args, image_encoder=None):
    return Datasets(parse_datasets(train_dataset, eval_dataset, args), tokenizer, spec, args, image_encoder)

"""Train SmolVLM-256M with DPO on labels that only the image determines: `python -m benchmarks.images`.

Every row asks the same question, and each word is as often chosen as rejected. So text alone gives an accuracy of 0.5.
"""

import random
import sys
import tempfile
from typing import Any

from PIL import Image, ImageDraw

from tests import ranks, tiny

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ("Alpha", "Bravo")  # for a reddish and a bluish disc
IMAGE_SIZE = 128  # one tile of a quarter of the usual side, so that a CPU can do it
STEP_COUNT = 40


def make_rows(count: int, seed: int, *, is_blank: bool = False) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        label = index % 2
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
        colour = [rng.randint(0, 90) for _ in range(3)]
        colour[2 * label] = rng.randint(170, 255)
        centre = (rng.randint(48, 80), rng.randint(48, 80))
        if not is_blank:
            ImageDraw.Draw(image).circle(centre, rng.randint(32, 56), tuple(colour))
        answers = {
            "chosen": tiny.make_messages("assistant", WORDS[label]),
            "rejected": tiny.make_messages("assistant", WORDS[1 - label]),
        }
        rows.append({"prompt": tiny.make_messages("user", "What is the code word?"), "images": [image], **answers})
    return rows


def train(output_directory: str) -> dict[str, dict[str, float]]:
    from peft import LoraConfig
    from transformers import AutoProcessor

    from dscompat.trainers import DPOConfig, DPOTrainer

    size = {"longest_edge": IMAGE_SIZE}
    processor = AutoProcessor.from_pretrained(MODEL, size=size, max_image_size=size, do_image_splitting=False)
    processor.image_seq_len = 4
    args = DPOConfig(
        output_dir=output_directory,
        deepspeed="zero3",
        max_steps=STEP_COUNT,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        shuffle_dataset=False,  # each step has both words equally often, so only the image can lower the loss
        per_device_train_batch_size=2,
        freeze_vision_tower=True,
        save_strategy="no",
        logging_steps=4,
        disable_tqdm=True,
    )
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = DPOTrainer(
        MODEL, args=args, train_dataset=make_rows(48, 0), processing_class=processor, peft_config=adapter
    )
    trainer.train()
    held_out = {"new images": make_rows(24, 1), "blank images": make_rows(8, 1, is_blank=True)}
    return {name: trainer.evaluate(dataset) for name, dataset in held_out.items()}


if __name__ == "__main__":
    from benchmarks import images

    ranks.TIMEOUT = 1800
    with tempfile.TemporaryDirectory() as output:
        try:
            results = ranks.run(ranks.get_default_world_size(), images.train, output)
        finally:
            ranks.close_all()
    for name, metrics in results.items():
        print(f"{name}: accuracy {metrics['eval_rewards/accuracies']:.2f}, loss {metrics['eval_loss']:.3f}")
    sys.exit(results["new images"]["eval_rewards/accuracies"] < 0.9)

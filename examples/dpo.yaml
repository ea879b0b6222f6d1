# DPO with LoRA under ZeRO-3, toward answers that come to the point. The data is model-written.
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/preferences.jsonl
val_size: 4
output_dir: output/dpo-example
overwrite_output_dir: true

deepspeed: zero3
lora_rank: 8
per_device_train_batch_size: 2
learning_rate: 1.0e-4
num_train_epochs: 2
logging_steps: 1
plot_loss: true

# DPO with LoRA on a 70B model. For 8 GPUs of 80 GiB, or for several such nodes.
# The pass without the adapter has a ZeRO-3 trace of its own, so there is no need to turn prefetching off.
method: dpo
model: Qwen/Qwen2.5-72B-Instruct
dataset: examples/preferences.jsonl  # put yours here
output_dir: output/dpo-70b

deepspeed: zero3
bf16: true
gradient_checkpointing: true
max_length: 2048
lora_rank: 8
pref_ftx: 0.1

per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_ratio: 0.1
num_train_epochs: 1
val_size: 0.1
eval_steps: 500
eval_on_start: true

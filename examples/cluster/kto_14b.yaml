# KTO with LoRA on rows of up to 20,000 tokens, each shared by four GPUs. For 8 GPUs of 80 GiB.
# The reference is the policy with its adapter off, which DeepSpeed 0.14 to 0.15.2 answer with "inflight params".
method: kto
model: Qwen/Qwen2.5-14B-Instruct
dataset: examples/preferences.jsonl  # put yours here; a pair counts as one good and one bad answer
output_dir: output/kto-14b

deepspeed: zero3
bf16: true
gradient_checkpointing: true
sequence_parallel_size: 4
max_length: 20000
lora_rank: 48
lora_alpha: 32

per_device_train_batch_size: 2
learning_rate: 1.0e-4
warmup_ratio: 0.05
num_train_epochs: 2
val_size: 0.1
eval_steps: 500
save_total_limit: 5

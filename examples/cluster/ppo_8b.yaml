# PPO with LoRA, a reward model and gradient accumulation. For 8 GPUs of 80 GiB.
# From DeepSpeed 0.16.0, accumulating under ZeRO-3 ends in an assertion in `no_sync` with other trainers.
method: ppo
model: Qwen/Qwen3-8B
reward: Skywork/Skywork-Reward-V2-Qwen3-8B  # or the output_dir of `dscompat train rm`
dataset: examples/preferences.jsonl  # put yours here; only the prompts are read
output_dir: output/ppo-8b

deepspeed: zero3
bf16: true
gradient_checkpointing: true
max_length: 2048
max_completion_length: 512
top_p: 0.9
lora_rank: 8

per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.1
save_steps: 200

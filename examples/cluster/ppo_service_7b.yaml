# PPO with LoRA in fp16, with rewards from an HTTP service as docs/rewards.md describes it. For 8 GPUs of 80 GiB.
# DeepSpeed 0.16.4 renamed the method that other trainers call after generating.
method: ppo
model: Qwen/Qwen2.5-7B-Instruct
reward: http://127.0.0.1:8000/score  # every node must reach it
dataset: examples/preferences.jsonl  # put yours here; only the prompts are read
output_dir: output/ppo-service-7b

deepspeed: zero3
fp16: true
gradient_checkpointing: true
max_length: 4096
lora_rank: 8

per_device_train_batch_size: 1
learning_rate: 1.0e-5
num_ppo_epochs: 1
use_score_norm: true
num_train_epochs: 1

# PPO moves distilgpt2 toward positive text. The openings are model-written.
method: ppo
model: distilbert/distilgpt2
reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
dataset: examples/openings.jsonl
output_dir: output/ppo-example
overwrite_output_dir: true

deepspeed: zero3
lora_rank: 8
per_device_train_batch_size: 16
max_completion_length: 12
num_ppo_epochs: 2
use_score_norm: true
kl_coef: 0.03
learning_rate: 1.0e-3
lr_scheduler_type: constant
max_steps: 30
logging_steps: 1
log_completions: true
plot_loss: true

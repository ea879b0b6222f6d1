# On-policy distillation of all weights, on long rows, with both models offloaded. For 8 GPUs of 80 GiB.
# The loss is a mean over tokens, and truncation never cuts a prompt away.
method: gkd
model: Qwen/Qwen3-8B-Base
teacher_model: Qwen/Qwen3-8B
dataset: examples/preferences.jsonl  # put yours here
output_dir: output/gkd-8b

deepspeed: zero3_offload
bf16: true
gradient_checkpointing: true
use_liger_kernel: true
model_init_kwargs: {attn_implementation: flash_attention_2}
max_length: 16000
truncation_mode: keep_end

use_vllm: true
vllm_gpu_memory_utilization: 0.2
vllm_tensor_parallel_size: 8
max_completion_length: 8192
temperature: 0.9
lmbda: 1.0
beta: 1.0

per_device_train_batch_size: 1
per_device_eval_batch_size: 1
learning_rate: 1.0e-5
lr_scheduler_type: constant
num_train_epochs: 1
save_steps: 50
save_total_limit: 2

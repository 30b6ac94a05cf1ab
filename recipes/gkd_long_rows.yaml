# Reasoning traces of up to 32,768 tokens, each split over 4 GPUs. Launch with accelerate_configs/zero3_long_rows.yaml.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
teacher_model_name_or_path: Qwen/Qwen2.5-32B-Instruct
teacher_model_init_kwargs: {dtype: bfloat16}
teacher_sharding: shard
dataset_name: trl-lib/Capybara  # Name your own traces here.
output_dir: runs/gkd_long_rows

sequence_parallel_size: 4  # It must divide the ranks, and both models' heads, which are 12 and 40.

# The student learns the teacher's distribution along the given traces. Add `lmbda: 1` to train on its own.
lmbda: 0.0
beta: 0.0

use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear
bf16: true
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 2
micro_batch_tokens: auto
save_steps: 100
save_total_limit: 2

# A teacher too big for one GPU. Launch with accelerate_configs/zero3.yaml, or with ddp.yaml, where the student is quicker.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
teacher_model_name_or_path: Qwen/Qwen2.5-32B-Instruct
teacher_model_init_kwargs: {dtype: bfloat16}
teacher_sharding: shard
dataset_name: trl-lib/Capybara
output_dir: runs/gkd_large_teacher

# The student first fine-tunes on the teacher's text, and then learns from reverse KL on its own samples.
cold_start: 0.5
seq_kd: true  # Leave it out to fine-tune on the rows' own answers, which saves the teacher's writing.
lmbda: 1.0
beta: 1.0
max_new_tokens: 512

use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear
bf16: true
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
micro_batch_tokens: auto
save_steps: 100
save_total_limit: 2

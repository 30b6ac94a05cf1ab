# Packed fine-tuning on cross-entropy plus the teacher's distribution. Without the teacher lines it is TRL's SFT.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dtype: bfloat16
teacher_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: trl-lib/Capybara
output_dir: runs/sft

divergence: forward_kl
ce_weight: 0.5
distill_weight: 0.5
packing: true

use_peft: true
lora_target_modules: all-linear
bf16: true
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 8

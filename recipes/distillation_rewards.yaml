# On-policy distillation with a reward for right answers beside the teacher. The rows need their answers.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
teacher_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: data/train.jsonl
output_dir: runs/distillation_rewards

# The loss is reverse KL, as in TRL. Each rank samples 4 prompts 8 times each, and makes two updates on those.
max_completion_length: 256
num_generations: 8
num_iterations: 2
reward_funcs: [answer_match]  # Or your own, as file.py:function.
policy_weight: 1.0

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
micro_batch_tokens: auto
logging_steps: 10
save_merged_model: true

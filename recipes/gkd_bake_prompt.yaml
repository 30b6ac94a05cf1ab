# Bakes a system prompt into a model. The teacher is the student's own base, which alone sees the prompt, so there is only
# one model in memory. The data need only prompts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_kind: base
teacher_system_prompt: You are a calculator. Reply with only the result.
dataset_name: recipes/data/sums_train.jsonl
eval_dataset_name: recipes/data/sums_test.jsonl
output_dir: runs/gkd_bake_prompt

lmbda: 1.0
beta: 0.5
max_new_tokens: 32

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
max_steps: 10
per_device_train_batch_size: 16
micro_batch_tokens: auto
activation_checkpointing: false

eval_metrics: [answer_match]
per_device_eval_batch_size: 50
logging_steps: 1
save_strategy: "no"
save_merged_model: true

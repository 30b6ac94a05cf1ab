# A first run: `make demo`. The student learns from the teacher's scores of its own answers to 96 prompts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_init_kwargs: {dtype: float32}
dataset_name: recipes/data/demo_train.jsonl
eval_dataset_name: recipes/data/demo_eval.jsonl
output_dir: runs/demo

lmbda: 1.0
beta: 0.5
max_new_tokens: 48

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
max_steps: 18
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
activation_checkpointing: false

eval_on_start: true
eval_strategy: steps
eval_steps: 9
eval_generate: true
logging_steps: 1
save_strategy: "no"

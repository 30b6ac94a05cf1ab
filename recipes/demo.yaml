# A first run: `make demo`. The student learns sums, first from the teacher's answers and then from its scores of the
# student's own. No training row has an answer.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
teacher_model_init_kwargs: {dtype: float32}
# Without this, the teacher refuses a fifth of the sums, and the student learns that too.
teacher_system_prompt: You are a calculator. Reply with only the result.
dataset_name: recipes/data/sums_train.jsonl
eval_dataset_name: recipes/data/sums_test.jsonl
output_dir: runs/demo

cold_start: 0.5
seq_kd: true
lmbda: 1.0
beta: 1.0
max_new_tokens: 192  # The base explains at length, and needs this room for a fair score.

use_peft: true
lora_target_modules: all-linear
learning_rate: 2.0e-3
warmup_steps: 1
max_steps: 20
per_device_train_batch_size: 8
micro_batch_tokens: auto
activation_checkpointing: false

eval_metrics: [answer_match]
per_device_eval_batch_size: 50
logging_steps: 1
save_strategy: "no"
save_merged_model: true

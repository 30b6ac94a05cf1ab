# Distils between two model families. Each model keeps its own tokenizer and chat template.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
teacher_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
align_tokenizers: true
dataset_name: data/train.jsonl
output_dir: runs/gkd_two_tokenizers

# The student fine-tunes on the teacher's text, and the second half of the steps adds the teacher's scores of that text.
# The data need only prompts.
cold_start: 0.5
seq_kd: true
lmbda: 0.0
beta: 0.0
max_new_tokens: 256

use_peft: true
lora_target_modules: all-linear
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
micro_batch_tokens: auto
logging_steps: 10
save_merged_model: true

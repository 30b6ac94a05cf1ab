# Distils between two model families. Each model keeps its own tokenizer and chat template.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
teacher_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
align_tokenizers: true
dataset_name: data/train.jsonl
output_dir: runs/gkd_two_tokenizers

# Half of the micro-batches train on the student's samples, and half on the teacher's, so the data need only prompts.
lmbda: 0.5
seq_kd: true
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

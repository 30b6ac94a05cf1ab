# Retrieval of a question's context. Make the student first:
#   gkd-plus shrink sentence-transformers/all-MiniLM-L6-v2 runs/minilm-shrunk --layers 2
model_name_or_path: runs/minilm-shrunk
teacher_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: data/train.jsonl
eval_dataset_name: data/test.jsonl
dataset_columns: {answer: context}
output_dir: runs/embedding

divergence: forward_kl
distill_temperature: 2.0

learning_rate: 1.0e-4
warmup_steps: 5
num_train_epochs: 2
per_device_train_batch_size: 16
per_device_eval_batch_size: 16

eval_on_start: true
logging_steps: 10
save_strategy: "no"

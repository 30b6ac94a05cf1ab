# Question generation from rows with context, question and answer. Make the student first:
#   gkd-plus shrink google/flan-t5-small runs/flan-t5-shrunk --layers 3 --encoder_layers 6
model_name_or_path: runs/flan-t5-shrunk
teacher_model_name_or_path: google/flan-t5-small
dataset_name: data/train.jsonl
eval_dataset_name: data/test.jsonl
dataset_columns:
  prompt: "Generate a question with the answer \"{answer}\" about this text: {context}"
  completion: question
output_dir: runs/seq2seq

lmbda: 0.25
divergence: forward_kl
ce_weight: 0.5
hidden_weight: 1.0
hidden_loss: cosine
max_new_tokens: 32

learning_rate: 1.0e-3
warmup_steps: 5
num_train_epochs: 1
per_device_train_batch_size: 4
micro_batch_tokens: auto
per_device_eval_batch_size: 16

eval_on_start: true
predict_with_generate: true
logging_steps: 10
save_strategy: "no"

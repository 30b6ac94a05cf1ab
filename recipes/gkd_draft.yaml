# A draft model for speculative decoding. The teacher is the model that will check its drafts, and the prompts should
# be like those that it will serve.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
teacher_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: data/train.jsonl
test_split_size: 0.1
max_eval_samples: 200
output_dir: runs/draft

# A drafted token is accepted with a chance of one minus the total variation distance.
divergence: tvd
# A draft continues text that the teacher has accepted, which is distributed as the teacher's own.
seq_kd: true
lmbda: 0.0
# The temperature that you will serve at, for the samples, the loss and the metric.
temperature: 1.0
distill_temperature: 1.0
eval_temperature: 1.0
max_new_tokens: 256
eval_metrics: [acceptance_rate]

learning_rate: 1.0e-4
warmup_steps: 10
per_device_train_batch_size: 16
micro_batch_tokens: auto

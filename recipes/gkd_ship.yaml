# From a teacher to a pruned, distilled, 4-bit file for llama.cpp. It needs llama.cpp: see docs/guides/export.md.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
teacher_model_init_kwargs: {dtype: float32}
teacher_system_prompt: You are a calculator. Reply with only the result.
dataset_name: recipes/data/sums_train.jsonl
eval_dataset_name: recipes/data/sums_test.jsonl
output_dir: runs/ship

lmbda: 0.0
seq_kd: true
temperature: 0
divergence: forward_kl
max_new_tokens: 16
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
activation_checkpointing: false
learning_rate: 2.0e-4
warmup_steps: 2
eval_metrics: [answer_match]
save_strategy: "no"

stages:
  - {job: shrink, parameters: 240M, rows: 64}
  - {job: gkd, max_steps: 40}
  - {job: gkd, max_steps: 10, learning_rate: 3.0e-5, quantization_aware: q4_0}
  - {job: export, format: gguf, quantize: q4_0}

# Distils a vision-language model into a copy with half its text layers. First:
#   python recipes/data/write_shapes.py runs/shapes
#   gkd-plus shrink HuggingFaceTB/SmolVLM-256M-Instruct runs/half_smolvlm --layers 15
model_name_or_path: runs/half_smolvlm
teacher_model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_name: runs/shapes/train.jsonl
eval_dataset_name: runs/shapes/test.jsonl
output_dir: runs/gkd_vision

# A quarter of SmolVLM's usual pixels, which suits a CPU. On a GPU, keep only `do_image_splitting`, and raise `max_steps`.
processor_kwargs: &small
  do_image_splitting: false
  size: {longest_edge: 256}
  max_image_size: {longest_edge: 256}
  image_seq_len: 16
teacher_processor_kwargs: *small
dtype: float32
teacher_model_init_kwargs: {dtype: float32}

# A shrunk student writes nonsense at first, so half of the micro-batches are the teacher's samples.
lmbda: 0.5
seq_kd: true
beta: 0.0
max_new_tokens: 6

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
max_steps: 24
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
activation_checkpointing: false

eval_metrics: [token_f1]
per_device_eval_batch_size: 25
logging_steps: 4
save_strategy: "no"
save_merged_model: true

# Distils a vision-language model into a copy with half its text layers, which sees a sixteenth of the pixels. First:
#   python recipes/data/write_shapes.py runs/shapes
#   gkd-plus shrink HuggingFaceTB/SmolVLM-256M-Instruct runs/half_smolvlm --layers 15
#   gkd-plus cache --config recipes/gkd_vision.yaml
model_name_or_path: runs/half_smolvlm
teacher_model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_name: runs/shapes/train.jsonl
eval_dataset_name: runs/shapes/validation.jsonl
output_dir: runs/gkd_vision

# The student spends 4 tokens on a picture, and the teacher 64.
processor_kwargs:
  do_image_splitting: false
  size: {longest_edge: 128}
  max_image_size: {longest_edge: 128}
  image_seq_len: 4
teacher_processor_kwargs: {do_image_splitting: false}
dtype: float32
teacher_model_init_kwargs: {dtype: float32}

# A shrunk student needs many steps, and the teacher's vision tower is slow, so it scores each row only once.
lmbda: 0.0
beta: 0.0
teacher_cache_dir: runs/shapes/cache
max_new_tokens: 6

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
max_steps: 144
per_device_train_batch_size: 8
micro_batch_tokens: auto
activation_checkpointing: false

eval_metrics: [token_f1]
per_device_eval_batch_size: 10
logging_steps: 12
save_strategy: "no"
save_merged_model: true

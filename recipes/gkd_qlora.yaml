# Both models in 4 bits, each whole on every rank. Needs the `quantization` extra.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
teacher_model_name_or_path: Qwen/Qwen2.5-14B-Instruct
teacher_model_init_kwargs:
  dtype: bfloat16
  quantization_config: {load_in_4bit: true, bnb_4bit_quant_type: nf4, bnb_4bit_compute_dtype: bfloat16}
dataset_name: trl-lib/Capybara
output_dir: runs/gkd_qlora

# The student first fine-tunes on the teacher's text, and then learns from reverse KL on its own samples.
cold_start: 0.5
seq_kd: true  # Leave it out to fine-tune on the rows' own answers, which saves the teacher's writing.
lmbda: 1.0
beta: 1.0
max_new_tokens: 512

load_in_4bit: true
use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear
bf16: true
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
micro_batch_tokens: auto
save_steps: 100
save_total_limit: 2

# On-policy LoRA distillation from a teacher that runs on a stock vLLM server, with the loss of a local teacher. Start it:
#   vllm serve Qwen/Qwen2.5-32B-Instruct --tensor-parallel-size 2 --max-model-len 2048 \
#     --runner pooling --convert embed --pooler-config '{"task": "token_embed", "use_activation": false}'
# For a server that generates, set loss_top_k too. A key is read from GKD_PLUS_API_KEY.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
teacher_model_name_or_path: Qwen/Qwen2.5-32B-Instruct
teacher_model_server_url: http://localhost:8000
dataset_name: trl-lib/Capybara
output_dir: runs/gkd_served

# The student first fine-tunes on the rows' answers, and then learns from reverse KL on its own samples. This server
# cannot write, so for rows without answers set cold_start to 0.
cold_start: 0.5
lmbda: 1.0
beta: 1.0
max_new_tokens: 512

use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear
bf16: true
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
micro_batch_tokens: auto
save_steps: 100
save_total_limit: 2

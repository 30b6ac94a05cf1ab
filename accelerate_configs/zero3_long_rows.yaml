# ZeRO-3 for a recipe with `sequence_parallel_size`, which must divide `num_processes`.
# The recipe sets the size. Add no `parallelism_config` here, since accelerate's own way drops masks and windows.
distributed_type: DEEPSPEED
num_processes: 8
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: true
  zero3_save_16bit_model: true
compute_environment: LOCAL_MACHINE
machine_rank: 0
num_machines: 1
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false  # Stays false on CPU ranks too. Pass --use_cpu to the recipe instead.

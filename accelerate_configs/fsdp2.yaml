# Shards the student with FSDP2, and by default the teacher.
distributed_type: FSDP
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
compute_environment: LOCAL_MACHINE
machine_rank: 0
num_machines: 1
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false  # Stays false on CPU ranks too. Pass --use_cpu to the recipe instead.

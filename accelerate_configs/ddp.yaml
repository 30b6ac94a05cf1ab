# Every rank holds the whole student. Precision comes from the recipe.
distributed_type: MULTI_GPU
num_processes: 8
compute_environment: LOCAL_MACHINE
machine_rank: 0
num_machines: 1
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false  # Stays false on CPU ranks too. Pass --use_cpu to the recipe instead.

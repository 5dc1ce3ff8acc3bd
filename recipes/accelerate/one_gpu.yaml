# One GPU.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
distributed_type: 'NO'
num_processes: 1
gpu_ids: '0'   # with more in sight, TRL would split the model over them

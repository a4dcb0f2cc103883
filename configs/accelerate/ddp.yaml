# A whole copy of the model on each GPU: the first choice for LoRA. Change the count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8

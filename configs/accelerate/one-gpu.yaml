# One GPU; choose it with CUDA_VISIBLE_DEVICES. In all these files, precision is left to the training config's bf16.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1

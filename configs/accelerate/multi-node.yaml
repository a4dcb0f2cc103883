# ZeRO-2 over several nodes that share a file system. Run the launcher on each, with its --machine_rank and the
# first node's --main_process_ip, as slurm.sh does. num_processes counts the GPUs of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto

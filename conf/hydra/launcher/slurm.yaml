# One Slurm job for each job of a sweep. A job that is pre-empted or runs out of time saves a
# checkpoint, is put back in the queue, and goes on from there.
defaults:
  - submitit_slurm

partition: null
cpus_per_task: 4
gpus_per_node: null
mem_gb: 16
timeout_min: 60
max_num_timeout: 20  # requeues after running out of time
signal_delay_s: 120  # the warning before the end; a round and a checkpoint must fit in it
array_parallelism: 64
name: torchbandits

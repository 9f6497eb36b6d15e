# leverbook run -f parameters/run.yaml
# On the command line, the same is: leverbook run --steps 20 -- torchrun --nproc-per-node 2 train.py
command: torchrun --standalone --nproc-per-node 2 train.py
directory: parameters/workloads/ddp # where it runs; leave out for the current folder
steps: 20                # time this many steps, then stop; leave out to run to the end
# samples_per_step: 16   # for one replica; only where the batches cannot be counted
# step: model:Net.generate   # only where the step is not found by itself
profiler: torch          # or rocprofv3, nsys or none
memory_history: false    # true records what allocates the GPU's memory
# stall_time: 10m        # end a job that neither steps nor prints for this long

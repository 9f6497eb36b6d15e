# leverbook plan -f parameters/plan.yaml. docs/plan.md lists every parameter.
model: mixtral-8x22b  # or a config.json, or a Megatron or Primus YAML file
gpu: MI355X  # or `cluster: my-cluster.yaml`, for your own nodes and network
gpus: 64
seq_len: 8192
global_batch: 512  # sequences in a step
precision: bf16

# Try only these values on these axes.
pin:
  - ep=8
  - schedule=1f1b,interleaved  # what Megatron-LM has

# Tables of runs, folders of run, launch or optimize, and layer benchmarks.
anchors: []

memory_margin: 0.03  # kept free above the upper bound on memory

# An NVL72 rack counts as one node, of which jobs usually take 64 GPUs.
gpu: GB200
gpus_per_node: 64
topology: switched
nics_per_node: 64
nic_gb_per_s: 50

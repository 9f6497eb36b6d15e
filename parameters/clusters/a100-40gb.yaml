# A usual A100-40GB node, with one 200 Gb/s NIC for each GPU.
gpu: A100-40GB
gpus_per_node: 8
topology: switched
nics_per_node: 8
nic_gb_per_s: 25

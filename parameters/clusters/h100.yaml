# A usual H100 node, with one 400 Gb/s NIC for each GPU.
gpu: H100
gpus_per_node: 8
topology: switched
nics_per_node: 8
nic_gb_per_s: 50

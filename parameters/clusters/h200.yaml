# A usual H200 node, with one 400 Gb/s NIC for each GPU.
gpu: H200
gpus_per_node: 8
topology: switched
nics_per_node: 8
nic_gb_per_s: 50

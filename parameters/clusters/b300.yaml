# A usual B300 node, with one 800 Gb/s NIC for each GPU.
gpu: B300
gpus_per_node: 8
topology: switched
nics_per_node: 8
nic_gb_per_s: 100

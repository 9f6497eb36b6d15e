# Four APUs, each pair joined by two links of 64 GB/s.
gpu: MI300A
gpus_per_node: 4
topology: mesh
link_gb_per_s: 128
nics_per_node: 4
nic_gb_per_s: 25

# AMD's advice for Instinct hosts, cut to what Linux can see, so that it needs no BMC.
# A knob takes one value or a list of acceptable ones. One that is left out is only recorded.
format: 1
want:
  boost: "on"
  governor: performance
  deep_idle: "off"
  numa_balancing: "off"
  iommu: pt
  intel_iommu: "on"
  pci_realloc: "off"
  pci_bfsort: "on"
  pcie_aspm: "off"
  gpu_link: 32 GT/s x16
  hip_force_dev_kernarg: 1
  hsa_override_cpu_affinity_debug: 0

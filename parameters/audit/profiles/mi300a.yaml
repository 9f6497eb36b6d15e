# The MI300A, whose CPU and GPU share one package and one memory.
format: 1
extends: os
want:
  huge_pages: always
  iommu: "off"
  gpu_link: []  # an empty list takes a target away

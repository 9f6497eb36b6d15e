# Peak figures of each device as PyTorch sees it. TFLOP/s are dense; links are per direction.
# AMD figures follow the ROCm documentation's specification tables, except that those of the
# MI300A and the FP64 rates of the MI350 series come from third-party copies of AMD's tables.
# NVIDIA figures and the best measured GEMM rates follow Stas Bekman's "Machine Learning
# Engineering" (compute/accelerator) and other secondary sources. The first matching pattern wins.
format: 1
gpus:
  - name: MI210
    pattern: MI210
    arch: gfx90a
    compute_units: 104
    memory_gb: 64
    memory_tb_per_s: 1.6
    power_w: 300
    matrix_tflops: {fp64: 45.3, fp32: 45.3, fp16: 181, bf16: 181}
    vector_tflops: {fp64: 22.6, fp32: 22.6}
    links: 3
    link_gb_per_s: 50
    source: AMD's ROCm documentation
  - name: MI250X
    pattern: MI250
    arch: gfx90a
    compute_units: 110
    memory_gb: 64
    memory_tb_per_s: 1.6
    power_w: 250
    matrix_tflops: {fp64: 47.85, fp32: 47.85, fp16: 191.5, bf16: 191.5}
    vector_tflops: {fp64: 23.95, fp32: 23.95}
    link_gb_per_s: 50
    source: AMD's ROCm documentation, for one of the module's two dies
  - name: MI300A
    pattern: MI300A
    arch: gfx942
    compute_units: 228
    memory_gb: 128
    memory_tb_per_s: 5.3
    power_w: 550
    matrix_tflops: {fp64: 122.6, fp32: 122.6, fp16: 980.6, bf16: 980.6, fp8: 1961}
    vector_tflops: {fp64: 61.3, fp32: 122.6}
    source: third-party copies of AMD's tables
  - name: MI300X
    pattern: MI300X
    arch: gfx942
    compute_units: 304
    memory_gb: 192
    memory_tb_per_s: 5.3
    power_w: 750
    matrix_tflops: {fp64: 163.4, fp32: 163.4, fp16: 1307.4, bf16: 1307.4, fp8: 2614.9}
    vector_tflops: {fp64: 81.7, fp32: 163.4}
    links: 7
    link_gb_per_s: 64
    best_bf16_gemm_tflops: 668
    source: AMD's ROCm documentation
  - name: MI325X
    pattern: MI325X
    arch: gfx942
    compute_units: 304
    memory_gb: 256
    memory_tb_per_s: 6.0
    power_w: 1000
    matrix_tflops: {fp64: 163.4, fp32: 163.4, fp16: 1307.4, bf16: 1307.4, fp8: 2614.9}
    vector_tflops: {fp64: 81.7, fp32: 163.4}
    links: 7
    link_gb_per_s: 64
    best_bf16_gemm_tflops: 785
    source: AMD's ROCm documentation
  - name: MI350X
    pattern: MI350X
    arch: gfx950
    compute_units: 256
    memory_gb: 288
    memory_tb_per_s: 8.0
    power_w: 1000
    matrix_tflops: {fp64: 72.1, fp32: 144.2, fp16: 2307, bf16: 2307, fp8: 4614}
    vector_tflops: {fp64: 72.1, fp32: 144.2}
    links: 7
    link_gb_per_s: 76.5
    source: AMD's ROCm documentation; matrix rates computed from units and clock
  - name: MI355X
    pattern: MI355X
    arch: gfx950
    compute_units: 256
    memory_gb: 288
    memory_tb_per_s: 8.0
    power_w: 1400
    matrix_tflops: {fp64: 78.6, fp32: 157.3, fp16: 2517, bf16: 2517, fp8: 5033}
    vector_tflops: {fp64: 78.6, fp32: 157.3}
    links: 7
    link_gb_per_s: 76.5
    best_bf16_gemm_tflops: 1565
    source: AMD's ROCm documentation; matrix rates computed from units and clock
  - name: A100-40GB
    pattern: A100.*40 ?GB
    arch: sm_80
    compute_units: 108
    memory_gb: 40
    memory_tb_per_s: 1.555
    power_w: 400
    matrix_tflops: {fp64: 19.5, tf32: 156, fp16: 312, bf16: 312}
    vector_tflops: {fp64: 9.7, fp32: 19.5}
    links: 1
    link_gb_per_s: 300
    best_bf16_gemm_tflops: 271
    source: secondary sources
  - name: A100
    pattern: A100(?!0|.*PCIe)
    arch: sm_80
    compute_units: 108
    memory_gb: 80
    memory_tb_per_s: 2.04
    power_w: 400
    matrix_tflops: {fp64: 19.5, tf32: 156, fp16: 312, bf16: 312}
    vector_tflops: {fp64: 9.7, fp32: 19.5}
    links: 1
    link_gb_per_s: 300
    best_bf16_gemm_tflops: 271
    source: secondary sources, for the SXM 80 GB model
  - name: H100-96GB
    pattern: H100.96 ?GB
    arch: sm_90
    compute_units: 132
    memory_gb: 96
    memory_tb_per_s: 2.4
    power_w: 500
    matrix_tflops: {fp64: 66.9, tf32: 494.7, fp16: 989.4, bf16: 989.4, fp8: 1978.9}
    vector_tflops: {fp64: 33.5, fp32: 66.9}
    links: 1
    link_gb_per_s: 450
    source: TorchTitan's benchmark notes, for Meta's HBM2e model; rates and link as the SXM model's
  - name: H100
    pattern: H100(?!.*(PCIe|NVL))
    arch: sm_90
    compute_units: 132
    memory_gb: 80
    memory_tb_per_s: 3.35
    power_w: 700
    matrix_tflops: {fp64: 66.9, tf32: 494.7, fp16: 989.4, bf16: 989.4, fp8: 1978.9}
    vector_tflops: {fp64: 33.5, fp32: 66.9}
    links: 1
    link_gb_per_s: 450
    best_bf16_gemm_tflops: 795
    source: secondary sources, for the SXM model
  - name: H200
    pattern: (?<!G)H200(?!.*NVL)
    arch: sm_90
    compute_units: 132
    memory_gb: 141
    memory_tb_per_s: 4.8
    power_w: 700
    matrix_tflops: {fp64: 66.9, tf32: 494.7, fp16: 989.4, bf16: 989.4, fp8: 1978.9}
    vector_tflops: {fp64: 33.5, fp32: 66.9}
    links: 1
    link_gb_per_s: 450
    source: secondary sources, for the SXM model
  - name: B200
    pattern: (?<!G)B200
    arch: sm_100
    compute_units: 148
    memory_gb: 180
    memory_tb_per_s: 7.7
    power_w: 1000
    matrix_tflops: {fp64: 37, tf32: 1100, fp16: 2250, bf16: 2250, fp8: 4500}
    vector_tflops: {fp64: 37, fp32: 75}
    links: 1
    link_gb_per_s: 900
    best_bf16_gemm_tflops: 1745
    source: secondary sources, for the HGX model
  - name: B300
    pattern: (?<!G)B300
    arch: sm_103
    compute_units: 148
    memory_gb: 270
    memory_tb_per_s: 7.7
    power_w: 1100
    matrix_tflops: {tf32: 1125, fp16: 2250, bf16: 2250, fp8: 4500}
    vector_tflops: {fp32: 80}
    links: 1
    link_gb_per_s: 900
    best_bf16_gemm_tflops: 1892
    source: secondary sources, for the HGX model; the memory figures are unconfirmed
  - name: GB200
    pattern: GB200
    arch: sm_100
    compute_units: 152
    memory_gb: 186
    memory_tb_per_s: 8.0
    power_w: 1200
    matrix_tflops: {tf32: 1250, fp16: 2500, bf16: 2500, fp8: 5000}
    vector_tflops: {fp32: 80}
    links: 1
    link_gb_per_s: 900
    best_bf16_gemm_tflops: 1822
    source: secondary sources, for one GPU of an NVL72 rack; units and memory are unconfirmed
  - name: GB300
    pattern: GB300
    arch: sm_103
    compute_units: 152
    memory_gb: 279
    memory_tb_per_s: 8.0
    power_w: 1400
    matrix_tflops: {tf32: 1250, fp16: 2500, bf16: 2500, fp8: 5000}
    vector_tflops: {fp32: 80}
    links: 1
    link_gb_per_s: 900
    source: secondary sources, for one GPU of an NVL72 rack; units and memory are unconfirmed
# `analyze` uses the peaks of the GPUs below, but `plan` has no cluster preset for them.
analysis_only:
  - name: V100S
    pattern: V100S
    arch: sm_70
    compute_units: 80
    memory_gb: 32
    memory_tb_per_s: 1.134
    power_w: 250
    matrix_tflops: {fp16: 130}
    vector_tflops: {fp64: 8.2, fp32: 16.4}
    source: computed from units and boost clock
  - name: V100-PCIE
    pattern: V100.PCIe
    arch: sm_70
    compute_units: 80
    memory_gb: 32
    memory_tb_per_s: 0.9
    power_w: 250
    matrix_tflops: {fp16: 112}
    vector_tflops: {fp64: 7, fp32: 14}
    source: computed from units and boost clock
  - name: V100
    pattern: \bV100
    arch: sm_70
    compute_units: 80
    memory_gb: 32
    memory_tb_per_s: 0.9
    power_w: 300
    matrix_tflops: {fp16: 125}
    vector_tflops: {fp64: 7.8, fp32: 15.7}
    links: 6
    link_gb_per_s: 25
    source: computed from units and boost clock, for the SXM2 model
  - name: T4
    pattern: \bT4\b
    arch: sm_75
    compute_units: 40
    memory_gb: 16
    memory_tb_per_s: 0.32
    power_w: 70
    matrix_tflops: {fp16: 65}
    vector_tflops: {fp32: 8.1}
    source: computed from units and boost clock
  - name: A100-PCIE
    pattern: A[18]00(?!.*40 ?GB)\b.*PCIe
    arch: sm_80
    compute_units: 108
    memory_gb: 80
    memory_tb_per_s: 1.935
    power_w: 300
    matrix_tflops: {fp64: 19.5, tf32: 156, fp16: 312, bf16: 312}
    vector_tflops: {fp64: 9.7, fp32: 19.5}
    source: secondary sources, for the 80 GB model
  - name: A800
    pattern: A800.SXM.*80 ?GB
    arch: sm_80
    compute_units: 108
    memory_gb: 80
    memory_tb_per_s: 2.04
    power_w: 400
    matrix_tflops: {fp64: 19.5, tf32: 156, fp16: 312, bf16: 312}
    vector_tflops: {fp64: 9.7, fp32: 19.5}
    source: as the A100, from which only its links differ
  - name: A10
    pattern: \bA10\b
    arch: sm_86
    compute_units: 72
    memory_gb: 24
    memory_tb_per_s: 0.6
    power_w: 150
    matrix_tflops: {tf32: 62.5, fp16: 125, bf16: 125}
    vector_tflops: {fp32: 31.2}
    source: secondary sources
  - name: A40
    pattern: \bA40\b
    arch: sm_86
    compute_units: 84
    memory_gb: 48
    memory_tb_per_s: 0.696
    power_w: 300
    matrix_tflops: {tf32: 74.8, fp16: 149.7, bf16: 149.7}
    vector_tflops: {fp32: 37.4}
    source: secondary sources
  - name: L4
    pattern: \bL4\b
    arch: sm_89
    compute_units: 58
    memory_gb: 24
    memory_tb_per_s: 0.3
    power_w: 72
    matrix_tflops: {tf32: 60, fp16: 121, bf16: 121, fp8: 242}
    vector_tflops: {fp32: 30.3}
    source: secondary sources
  - name: L40S
    pattern: \bL40S\b
    arch: sm_89
    compute_units: 142
    memory_gb: 48
    memory_tb_per_s: 0.864
    power_w: 350
    matrix_tflops: {tf32: 183, fp16: 362, bf16: 362, fp8: 733}
    vector_tflops: {fp32: 91.6}
    source: secondary sources
  - name: H100-PCIE
    pattern: H[18]00.PCIe
    arch: sm_90
    compute_units: 114
    memory_gb: 80
    memory_tb_per_s: 2.0
    power_w: 350
    matrix_tflops: {tf32: 378, fp16: 756, bf16: 756, fp8: 1513}
    vector_tflops: {fp32: 51.2}
    source: secondary sources; the H800's differs in FP64, which is left out
  - name: H800
    pattern: H800(?!.*NVL)
    arch: sm_90
    compute_units: 132
    memory_gb: 80
    memory_tb_per_s: 3.35
    power_w: 700
    matrix_tflops: {tf32: 494.7, fp16: 989.4, bf16: 989.4, fp8: 1978.9}
    vector_tflops: {fp32: 66.9}
    source: secondary sources, for the SXM model
  - name: RTX3090
    pattern: RTX ?3090\b(?! Ti)
    arch: sm_86
    compute_units: 82
    memory_gb: 24
    memory_tb_per_s: 0.936
    power_w: 350
    matrix_tflops: {tf32: 35.6, fp16: 71, bf16: 71}
    vector_tflops: {fp32: 35.6}
    source: computed from units and boost clock, accumulating in FP32
  - name: RTX4090
    pattern: RTX ?4090\b(?! (D|Laptop))
    arch: sm_89
    compute_units: 128
    memory_gb: 24
    memory_tb_per_s: 1.008
    power_w: 450
    matrix_tflops: {tf32: 82.6, fp16: 165.2, bf16: 165.2, fp8: 330.3}
    vector_tflops: {fp32: 82.6}
    source: computed from units and boost clock, accumulating in FP32
  - name: MI100
    pattern: MI100
    arch: gfx908
    compute_units: 120
    memory_gb: 32
    memory_tb_per_s: 1.229
    power_w: 300
    matrix_tflops: {fp32: 46.1, fp16: 184.6, bf16: 92.3}
    vector_tflops: {fp64: 11.5, fp32: 23.1}
    source: computed from units and boost clock

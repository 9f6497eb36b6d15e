# Models of your own ops: leverbook analyze TRACE --op-models op-models.yaml
# The ops here are made up. docs/op-models.md explains every key.
format: 1
ops:
  # `inputs` names the sizes of the op's first arguments. M takes all the leading sizes.
  - op: mylib::fused_mlp
    inputs: [[M, K], [K, N]]
    flops: 4 * M * K * N
    bytes: (2 * M * K + 2 * K * N) * element_bytes
    matrix: true

  # _ skips a size, and a name on its own takes a number that was passed to the op.
  - op: mylib::edge_messages
    inputs: [[nodes, width], [_, edges], rounds]
    bytes: rounds * 2 * edges * width * element_bytes

  # A kernel's name works too, and * stands for any text.
  - op: stencil_kernel*
    bytes: 2 * input_bytes

/* $name: a batch of products by Composable Kernel, at sizes that each call gives. */

#include "ck/tensor_operation/gpu/device/impl/device_batched_gemm_multiple_d_xdl_cshuffle_v3.hpp"
$shared
$names
using Instance = DeviceBatchedGemmMultiD_Xdl_CShuffle_V3<
    $arguments>;

ES_CALL {
  return with_views<3, $element>(tensors, sizes, stream, [](auto a, auto b, auto c, auto queue) {
    const int m = c.shape[1], n = c.shape[2];
    const auto argument = Instance::MakeArgument(
        a.data, b.data, {}, c.data, m, n, a.shape[2], c.shape[0], a.pitch($a_by_rows),
        b.pitch($b_by_rows), {}, n, a.strides[0], b.strides[0], {}, m * n, PassThrough{},
        PassThrough{}, PassThrough{});
    return run<Instance>(argument, queue);
  });
}

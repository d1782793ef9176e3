/* $name: a product by Composable Kernel, at sizes that each call gives. */

#include "ck/tensor_operation/gpu/device/impl/device_gemm_xdl_cshuffle_v3.hpp"
$shared
$names
using Instance = DeviceGemm_Xdl_CShuffleV3<
    $arguments>;

ES_CALL {
  return with_views<2, $element>(tensors, sizes, stream, [](auto a, auto b, auto c, auto queue) {
    const auto argument = Instance::MakeArgument(
        static_cast<const $element *>(a.data), static_cast<const $element *>(b.data),
        static_cast<$element *>(c.data), c.shape[0], c.shape[1], a.shape[1], a.pitch($a_by_rows),
        b.pitch($b_by_rows), c.shape[1], 1, PassThrough{}, PassThrough{}, PassThrough{});
    return run<Instance>(argument, queue);
  });
}

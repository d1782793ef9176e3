/* $name: a convolution by Composable Kernel, at sizes that each call gives. */

#include "ck/tensor_operation/gpu/device/impl/device_grouped_conv_fwd_multiple_abd_xdl_cshuffle_v3.hpp"
$shared
$names
using Instance = DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<
    $arguments>;

using Five = std::array<ck::index_t, 5>;
static const std::array<ck::index_t, 2> window[] = {$window};
constexpr bool channels_first = $has_scratch;

/* A dense tensor's lengths and strides, with groups split off its dimension `channels`. */
static std::array<Five, 2> grouped(const View<4> &view, int channels, int groups) {
  int steps[4], step = 1;
  for (int dim : channels_first ? std::array{3, 2, 1, 0} : std::array{1, 3, 2, 0})
    steps[dim] = step, step *= view.shape[dim];
  Five lengths = {groups, view.shape[0], view.shape[1], view.shape[2], view.shape[3]};
  lengths[1 + channels] /= groups;
  return {lengths, {lengths[1 + channels] * steps[channels], steps[0], steps[1], steps[2], steps[3]}};
}

ES_CALL {
  return with_views<4, $element>(tensors, sizes, stream, [=](auto x, auto w, auto y, auto queue) {
    const int groups = x.shape[1] / w.shape[1];
    const auto image = grouped(x, 1, groups), filters = grouped(w, 0, groups);
    const auto result = grouped(y, 1, groups);
    const auto [strides, dilations, paddings] = window;
    auto argument = Instance::MakeArgument(
        x.data, w.data, {}, y.data, image[0], image[1], filters[0], filters[1], {}, {}, result[0],
        result[1], strides, dilations, paddings, paddings, PassThrough{}, PassThrough{},
        PassThrough{});
    if (channels_first) {
      const size_t room = sizes[3 * 8] * sizeof($element);
      if (Instance{}.GetWorkSpaceSize(&argument) > room) return "CK needs more scratch memory";
      Instance{}.SetWorkSpacePointer(&argument, tensors[3]);
    }
    return run<Instance>(argument, queue);
  });
}

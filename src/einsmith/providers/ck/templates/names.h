#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"

using namespace ck::tensor_operation::device;
using namespace ck::tensor_layout::convolution;
using ck::BlockGemmPipelineScheduler;
using ck::BlockGemmPipelineVersion;
using ck::tensor_operation::element_wise::PassThrough;
using Row = ck::tensor_layout::gemm::RowMajor;
using Col = ck::tensor_layout::gemm::ColumnMajor;
using F16 = ck::half_t;
using BF16 = ck::bhalf_t;
using F32 = float;

template <class Instance, class Argument>
static const char *run(const Argument &argument, hipStream_t stream) {
  if (!Instance::IsSupportedArgument(argument)) return unsupported;
  Instance::MakeInvoker().Run(argument, StreamConfig{stream});
  return nullptr;
}

/* $name: a product by CK-Tile, at sizes that each call gives. */

#include <hip/hip_runtime.h>

#include "ck_tile/core.hpp"
#include "ck_tile/host/kernel_launch.hpp"
#include "ck_tile/ops/epilogue.hpp"
#include "ck_tile/ops/gemm.hpp"
$shared
using namespace ck_tile;
using Row = tensor_layout::gemm::RowMajor;
using Col = tensor_layout::gemm::ColumnMajor;
using F16 = half_t;
using BF16 = bf16_t;

template <class T, class A, class B, class C, int M, int N, int K, bool PadM, bool PadN, bool PadK>
static const char *run(const GemmHostArgs &given, hipStream_t stream) {
  using Shape = TileGemmShape<sequence<M, N, K>, sequence<2, 2, 1>, sequence<32, 32, 16>>;
  using Partitioner = GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>;
  using Plain = TileGemmTraits<PadM, PadN, PadK, A, B, C>;
  using Traits = TileGemmUniversalTraits<PadM, PadN, PadK, false, A, B, C>;
  using Loop = BaseGemmPipelineAgBgCrCompV3<GemmPipelineProblem<T, T, float, Shape, Plain>>;

  const char *failure = nullptr;
  const auto launch = [&](auto has_hot_loop, auto tail) {
    using Problem = UniversalGemmPipelineProblem<T, T, float, Shape, Traits,
                                                 GemmPipelineScheduler::Intrawave,
                                                 has_hot_loop.value, tail.value>;
    using Epilogue = CShuffleEpilogue<CShuffleEpilogueProblem<
        T, T, tuple<>, float, T, tuple<>, C, element_wise::PassThrough, Problem::kBlockSize, M, N, 2,
        2, 32, 32, 16, Problem::TransposeC, memory_operation_enum::set>>;
    using Kernel = GemmKernel<Partitioner, GemmPipelineAgBgCrCompV3<Problem>, Epilogue>;
    const auto arguments = Kernel::MakeKernelArgs(given);
    constexpr dim3 block = Kernel::BlockSize();
    const dim3 grid = Kernel::GridSize(given.M, given.N, 1);
    if (!Kernel::IsSupportedArgument(arguments)) failure = unsupported;
    else launch_kernel({stream}, make_kernel<block.x, 1>(Kernel{}, grid, block, 0, arguments));
  };
  const index_t turns = Partitioner::GetLoopNum(given.K);
  Loop::TailHandler(launch, Loop::BlockHasHotloop(turns), Loop::GetBlockLoopTailNum(turns));
  return failure;
}

ES_CALL {
  return with_views<2, $element>(tensors, sizes, stream, [](auto a, auto b, auto c, auto queue) {
    const GemmHostArgs given(a.data, b.data, c.data, 1, c.shape[0], c.shape[1], a.shape[1],
                             a.pitch($a_by_rows), b.pitch($b_by_rows), c.shape[1]);
    return run<$arguments>(given, queue);
  });
}

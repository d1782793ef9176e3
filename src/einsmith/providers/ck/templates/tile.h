/* $name: a product by CK-Tile, at sizes that each call gives. */

#include <hip/hip_runtime.h>

#include <type_traits>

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

/* CK-Tile's releases differ in their templates' trailing values. Each form is asked for in turn. */
template <class T, class C, auto... Values>
concept HasEpilogue = requires {
  typename CShuffleEpilogueProblem<T, T, tuple<>, float, T, tuple<>, C, element_wise::PassThrough,
                                   Values...>;
};

template <class T, class C, auto... Values>
using Epilogue = CShuffleEpilogue<CShuffleEpilogueProblem<T, T, tuple<>, float, T, tuple<>, C,
                                                          element_wise::PassThrough, Values...>>;

template <class T, class Shape, class Traits, auto... Values>
concept HasPipeline =
    requires { typename UniversalGemmPipelineProblem<T, T, float, Shape, Traits, Values...>; };

/* An alias would be checked even in the branch that is not taken. */
template <class T, class Shape, class Traits, auto... Values>
struct Pipeline {
  using Problem = UniversalGemmPipelineProblem<T, T, float, Shape, Traits, Values...>;
  using type = GemmPipelineAgBgCrCompV3<Problem>;
};

constexpr int threads = 4 * 64;

/* The oldest form starts with the block's size, and all but the newest end with how C is stored. */
template <class T, class C, auto... Sizes>
static auto epilogue_of() {
  constexpr auto set = memory_operation_enum::set;
  if constexpr (HasEpilogue<T, C, threads, Sizes..., false, set>)
    return std::type_identity<Epilogue<T, C, threads, Sizes..., false, set>>{};
  else if constexpr (HasEpilogue<T, C, Sizes..., false, set>)
    return std::type_identity<Epilogue<T, C, Sizes..., false, set>>{};
  else
    return std::type_identity<Epilogue<T, C, Sizes..., false>>{};
}

template <class Kernel>
static const char *launch(const GemmHostArgs &given, hipStream_t stream) {
  const auto arguments = Kernel::MakeKernelArgs(given);
  if (!Kernel::IsSupportedArgument(arguments)) return unsupported;
  const dim3 grid = Kernel::GridSize(given.M, given.N, 1), block = Kernel::BlockSize();
  if constexpr (requires { make_kernel<threads, 1>(Kernel{}, grid, block, 0, arguments); })
    launch_kernel({stream}, make_kernel<threads, 1>(Kernel{}, grid, block, 0, arguments));
  else
    launch_kernel({stream}, make_kernel<1>(Kernel{}, grid, block, 0, arguments));
  return nullptr;
}

template <class T, class A, class B, class C, int M, int N, int K, bool PadM, bool PadN, bool PadK>
static const char *run(const GemmHostArgs &given, hipStream_t stream) {
  using Shape = TileGemmShape<sequence<M, N, K>, sequence<2, 2, 1>, sequence<32, 32, 16>>;
  using Partitioner = GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>;
  using Traits = TileGemmUniversalTraits<PadM, PadN, PadK, false, A, B, C>;
  using Ending = typename decltype(epilogue_of<T, C, M, N, 2, 2, 32, 32, 16>())::type;
  constexpr auto scheduler = GemmPipelineScheduler::Intrawave;

  /* An older pipeline is built for each way that its loop can end. A newer one chooses as it runs. */
  if constexpr (HasPipeline<T, Shape, Traits, scheduler, true, TailNumber::Full>) {
    using Plain = TileGemmTraits<PadM, PadN, PadK, A, B, C>;
    using Loop = BaseGemmPipelineAgBgCrCompV3<GemmPipelineProblem<T, T, float, Shape, Plain>>;
    const char *failure = nullptr;
    const auto start = [&](auto has_hot_loop, auto tail) {
      using Body =
          typename Pipeline<T, Shape, Traits, scheduler, has_hot_loop.value, tail.value>::type;
      failure = launch<GemmKernel<Partitioner, Body, Ending>>(given, stream);
    };
    const index_t turns = Partitioner::GetLoopNum(given.K);
    Loop::TailHandler(start, Loop::BlockHasHotloop(turns), Loop::GetBlockLoopTailNum(turns));
    return failure;
  } else {
    using Body = typename Pipeline<T, Shape, Traits, scheduler>::type;
    return launch<GemmKernel<Partitioner, Body, Ending>>(given, stream);
  }
}

ES_CALL {
  return with_views<2, $element>(tensors, sizes, stream, [](auto a, auto b, auto c, auto queue) {
    const GemmHostArgs given(a.data, b.data, c.data, 1, c.shape[0], c.shape[1], a.shape[1],
                             a.pitch($a_by_rows), b.pitch($b_by_rows), c.shape[1]);
    return run<$arguments>(given, queue);
  });
}

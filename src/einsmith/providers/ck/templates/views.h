#include <cstdint>
#include <exception>
#include <string>

/* A tensor as es_call is given it. Strides count elements. */
template <int Rank>
struct View {
  void *data;
  int shape[Rank], strides[Rank];
  int64_t count = 1;
  bool is_too_large = false;

  View(void *const *tensors, const int64_t *sizes, int position, int itemsize)
      : data(tensors[position]) {
    sizes += 2 * Rank * position;
    for (int dim = 0; dim < Rank; dim++) {
      shape[dim] = sizes[dim], strides[dim] = sizes[Rank + dim];
      count *= sizes[dim];
      is_too_large |= sizes[dim] > INT32_MAX || sizes[dim] * sizes[Rank + dim] * itemsize > INT32_MAX;
    }
  }

  /* From one row of a matrix to the next, or from one column to the next. */
  int pitch(bool by_rows) const { return strides[Rank - 1 - by_rows]; }
};

static const char *const unsupported = "CK's instance does not support these sizes";

/* Calls `launch` with the operands and the result, unless there is nothing to add up. */
template <int Rank, class Element, class Launch>
static const char *with_views(void *const *tensors, const int64_t *sizes, void *stream,
                              Launch launch) {
  static thread_local std::string failure;
  const int itemsize = sizeof(Element);
  const View<Rank> a(tensors, sizes, 0, itemsize), b(tensors, sizes, 1, itemsize),
      c(tensors, sizes, 2, itemsize);
  const auto queue = static_cast<hipStream_t>(stream);
  if (!c.count) return nullptr;
  if (a.is_too_large || b.is_too_large || c.is_too_large) return "a tensor spans over 2 GiB";
  if (!a.count || !b.count)
    return hipMemsetAsync(c.data, 0, c.count * itemsize, queue) ? "hipMemsetAsync failed" : nullptr;
  try {
    return launch(a, b, c, queue);
  } catch (const std::exception &error) {
    return (failure = error.what()).c_str();
  }
}

#define ES_CALL \
  extern "C" __attribute__((visibility("default"))) const char *es_call( \
      void *const *tensors, const int64_t *sizes, void *stream)

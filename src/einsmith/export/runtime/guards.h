/* Errors, and checks of tensors. */

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sizes.h"

#define ES_TRY(call) do { es_status status_ = (call); if (status_) return status_; } while (0)
#define ES_REQUIRE(condition, ...) do { if (!(condition)) return es_fail(__VA_ARGS__); } while (0)
#define ES_ALIGNMENT 256

/* For long lists of launches, which take far longer to optimise than to run. */
#ifdef __clang__
#define ES_UNOPTIMISED __attribute__((optnone))
#else
#define ES_UNOPTIMISED __attribute__((optimize("O0")))
#endif

static _Thread_local char es_message[512];

__attribute__((format(printf, 2, 3)))
static es_status es_fail(es_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(es_message, sizeof es_message, format, values);
  va_end(values);
  return status;
}

typedef struct {
  const char *name;
  const void *data;
  int rank, itemsize, alignment, written;
  const int64_t *shape, *strides;
} es_tensor;

static inline int es_all_zero(int count, const int64_t *values) {
  while (count--)
    if (values[count]) return 0;
  return 1;
}

static inline int es_is_empty(const es_tensor *tensor) {
  for (int dim = 0; dim < tensor->rank; dim++)
    if (tensor->shape[dim] <= 0) return 1;
  return 0;
}

/* The stride of a dimension, or `idle` where no element depends on it. */
static inline int64_t es_stride(const es_tensor *tensor, int dim, int64_t idle) {
  if (tensor->shape[dim] == 1 || es_is_empty(tensor)) return idle;
  if (!es_all_zero(tensor->rank, tensor->strides)) return tensor->strides[dim];
  int64_t dense = 1;
  while (++dim < tensor->rank) dense = es_mul(dense, tensor->shape[dim]);
  return dense;
}

static inline es_status es_check_symbol(es_status failure, const char *name, int64_t value,
                                        int64_t multiple, int64_t limit) {
  ES_REQUIRE(0 <= value && value <= limit, failure,
             "%s is %" PRId64 ", and must be from 0 to %" PRId64, name, value, limit);
  ES_REQUIRE(value % multiple == 0, failure,
             "%s is %" PRId64 ", and must be a multiple of %" PRId64, name, value, multiple);
  return ES_OK;
}

static inline es_status es_check_layout(const es_tensor *tensor, const int64_t *shape,
                                        const int64_t *strides) {
  int broadcast = es_all_zero(tensor->rank, tensor->strides);
  for (int dim = 0; dim < tensor->rank; dim++) {
    ES_REQUIRE(tensor->shape[dim] == shape[dim], ES_ERROR_SHAPE,
               "%s.shape[%d] is %" PRId64 ", and must be %" PRId64, tensor->name, dim,
               tensor->shape[dim], shape[dim]);
    broadcast &= !strides[dim] || shape[dim] == 1;
  }
  for (int dim = 0; dim < tensor->rank && !broadcast; dim++) {
    int64_t stride = es_stride(tensor, dim, strides[dim]);
    ES_REQUIRE(stride == strides[dim], ES_ERROR_STRIDE,
               "%s.strides[%d] is %" PRId64 ", and must be %" PRId64, tensor->name, dim, stride,
               strides[dim]);
  }
  return ES_OK;
}

/* The bytes that a layout covers, as offsets from its first element. */
typedef struct { int64_t low, high; } es_span;

static inline es_span es_span_of(int itemsize, int rank, const int64_t *shape,
                                 const int64_t *strides) {
  es_span span = {0, itemsize};
  for (int dim = 0; dim < rank; dim++) {
    if (shape[dim] <= 0) return (es_span){0, 0};
    int64_t reach = es_mul(es_mul(shape[dim] - 1, strides[dim]), itemsize);
    span.low = es_max(span.low + es_min(reach, 0), -ES_HUGE);
    span.high = es_min(span.high + es_max(reach, 0), ES_HUGE);
  }
  return span;
}

/* Where a part of the workspace ends, if it starts at `start` and is to hold `span`. */
static inline int64_t es_end(int64_t start, es_span span) {
  return es_min(start + (span.high + ES_ALIGNMENT - 1) / ES_ALIGNMENT * ES_ALIGNMENT, ES_HUGE);
}

/* Places the parts of the workspace, and gives its size. `steps` has, for each part from the lowest
 * up: its number, that of its span, and a count of the parts that lie below it, with their numbers.
 * A negative number ends them. */
static inline int64_t es_stack(const int32_t *steps, const es_span *spans, int64_t *starts,
                               int64_t *ends) {
  int64_t bytes = 0;
  for (; steps[0] >= 0; steps += 3 + steps[2]) {
    int64_t start = 0;
    for (int i = 0; i < steps[2]; i++) start = es_max(start, ends[steps[3 + i]]);
    starts[steps[0]] = start;
    bytes = es_max(bytes, ends[steps[0]] = es_end(start, spans[steps[1]]));
  }
  return bytes;
}

static inline es_status es_check_memory(int count, const es_tensor *tensors,
                                        const es_span *spans) {
  for (int i = 0; i < count; i++) {
    const es_tensor *tensor = &tensors[i];
    uintptr_t at = (uintptr_t)tensor->data;
    if (spans[i].low == spans[i].high) continue;
    ES_REQUIRE(spans[i].high - spans[i].low < ES_HUGE, ES_ERROR_SHAPE, "%s is too large",
               tensor->name);
    ES_REQUIRE(at, ES_ERROR_ARGUMENT, "%s.data is NULL", tensor->name);
    ES_REQUIRE(at % tensor->alignment == 0, ES_ERROR_ALIGNMENT,
               "%s.data must lie at a multiple of %d bytes", tensor->name, tensor->alignment);
    for (int j = 0; j < i; j++) {
      uintptr_t other = (uintptr_t)tensors[j].data;
      int meet = spans[j].low != spans[j].high && at + spans[i].low < other + spans[j].high &&
                 other + spans[j].low < at + spans[i].high;
      ES_REQUIRE(!meet || !(tensor->written || tensors[j].written), ES_ERROR_OVERLAP,
                 "%s and %s share memory, and one of them is written", tensors[j].name,
                 tensor->name);
    }
  }
  return ES_OK;
}

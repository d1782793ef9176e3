/* OpenMP's parallel loop, for clang where it has no OpenMP runtime. With `-Xclang -fopenmp` clang
   turns a kernel's pragmas into calls of these functions, which have LLVM's documented interface.
   A kernel's region holds one dynamic or guided loop, and nothing else that needs the team. */

#include <stdarg.h>
#include <stdint.h>

/* Calls `work(data)` on up to `threads` threads, the caller's among them. See threads.c. */
extern void (*es_share)(int threads, void (*work)(void *), void *data);

typedef struct {
  void *body, **shared;
  int count, threads;
  int64_t taken;
} es_region;

static _Thread_local struct {
  es_region *region, alone;
  int wanted, guided;
  int64_t first, count, chunk;
} es_member;

#define ES_RUNTIME __attribute__((used, noinline)) static
#define ES_4(x, n) x(n), x(n + 1), x(n + 2), x(n + 3)
#define ES_16(x, n) ES_4(x, n), ES_4(x, n + 4), ES_4(x, n + 8), ES_4(x, n + 12)
#define ES_64(x, n) ES_16(x, n), ES_16(x, n + 16), ES_16(x, n + 32), ES_16(x, n + 48)
#define ES_256(x, n) ES_64(x, n), ES_64(x, n + 64), ES_64(x, n + 128), ES_64(x, n + 192)
#define ES_TYPE(n) void *
#define ES_SHARED(n) region->shared[n]
#define ES_BODY(many) \
  ((void (*)(int32_t *, int32_t *, many(ES_TYPE, 0)))region->body)(&id, &id, many(ES_SHARED, 0))

/* The region's body takes a pointer for each variable that it shares, and ignores any more. */
static void es_take_part(void *data) {
  es_region *region = es_member.region = data;
  int32_t id = 0;
  if (region->count <= 16) ES_BODY(ES_16);
  else ES_BODY(ES_256);
}

ES_RUNTIME int32_t __kmpc_global_thread_num(void *where) { return 0; }

ES_RUNTIME void __kmpc_push_num_threads(void *where, int32_t id, int32_t threads) {
  es_member.wanted = threads;
}

ES_RUNTIME void __kmpc_fork_call(void *where, int32_t count, void *body, ...) {
  void *shared[256];
  va_list given;
  va_start(given, body);
  for (int i = 0; i < count; i++) shared[i] = va_arg(given, void *);
  va_end(given);
  es_region region = {body, shared, count, es_member.wanted, 0};
  es_share(region.threads, es_take_part, &region);
}

ES_RUNTIME void __kmpc_serialized_parallel(void *where, int32_t id) {
  es_member.alone = (es_region){.threads = 1};
  es_member.region = &es_member.alone;
}

ES_RUNTIME void __kmpc_end_serialized_parallel(void *where, int32_t id) {}

ES_RUNTIME void __kmpc_dispatch_init_8(void *where, int32_t id, int32_t schedule, int64_t first,
                                       int64_t last, int64_t step, int64_t chunk) {
  enum { GUIDED = 36 };
  es_member.guided = (schedule & 0xff) == GUIDED;
  es_member.first = first, es_member.count = last - first + 1, es_member.chunk = chunk;
}

ES_RUNTIME int32_t __kmpc_dispatch_next_8(void *where, int32_t id, int32_t *is_last, int64_t *first,
                                          int64_t *last, int64_t *step) {
  es_region *region = es_member.region;
  int64_t count = es_member.count, run = es_member.chunk;
  if (es_member.guided) {
    int64_t left = count - __atomic_load_n(&region->taken, __ATOMIC_RELAXED);
    if (left / region->threads > run) run = left / region->threads;
  }
  int64_t start = __atomic_fetch_add(&region->taken, run, __ATOMIC_RELAXED);
  if (start >= count) return 0;
  *is_last = run >= count - start;
  *first = es_member.first + start;
  *last = es_member.first + (*is_last ? count : start + run) - 1;
  *step = 1;
  return 1;
}

ES_RUNTIME void __kmpc_dispatch_deinit(void *where, int32_t id) {}

/* A kernel's tensors may bear these names. */
#undef ES_RUNTIME
#undef ES_4
#undef ES_16
#undef ES_64
#undef ES_256
#undef ES_TYPE
#undef ES_SHARED
#undef ES_BODY

/* The device, where it is this processor. */

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#endif
#ifdef _WIN32
#include <malloc.h>
/* Declared here, since windows.h has macros with names that a tensor may bear. */
unsigned long GetActiveProcessorCount(unsigned short group);
#define es_processors() GetActiveProcessorCount(0xffff)
#define es_aligned(data, bytes) (*(data) = _aligned_malloc(bytes, ES_ALIGNMENT))
#define es_free _aligned_free
#else
#include <unistd.h>
#define es_processors() sysconf(_SC_NPROCESSORS_ONLN)
#define es_aligned(data, bytes) (!posix_memalign(data, ES_ALIGNMENT, bytes))
#define es_free free
#endif
void es_dismiss(void), es_close_pool(void);

#define ES_RUNS_AHEAD 0

typedef struct {
  int threads;
  int32_t *flags;
  int64_t *queue, queued, room;  /* for queue.h */
} es_device;

static int es_has(const char *feature) {
#ifdef __x86_64__
  enum { A, B, C, D };
  static const struct { const char *name; unsigned leaf, part, word, bit; } known[] = {
    {"sse2", 1, 0, D, 26}, {"fma", 1, 0, C, 12}, {"f16c", 1, 0, C, 29}, {"avx2", 7, 0, B, 5},
    {"bmi2", 7, 0, B, 8}, {"avx512f", 7, 0, B, 16}, {"avx512dq", 7, 0, B, 17},
    {"avx512bw", 7, 0, B, 30}, {"avx512vl", 7, 0, B, 31}, {"avx512vnni", 7, 0, C, 11},
    {"avx512bf16", 7, 1, A, 5}, {"amx-bf16", 7, 0, D, 22}, {"amx-tile", 7, 0, D, 24},
    {"amx-int8", 7, 0, D, 25},
  };
  /* These three also need the operating system to save their registers. */
  unsigned words[4] = {0}, saved = 0;
  __get_cpuid(1, &words[A], &words[B], &words[C], &words[D]);
  if (words[C] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if (!strcmp(feature, "avx2") && ~saved & 0x6) return 0;
  if (!strcmp(feature, "avx512f") && ~saved & 0xe6) return 0;
  if (!strcmp(feature, "amx-tile") && ~saved & 0x60000) return 0;
#ifdef __linux__
  enum { ARCH_CONTROL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  if (!strcmp(feature, "amx-tile") && syscall(ARCH_CONTROL, REQUEST_PERMISSION, TILE_DATA))
    return 0;
#endif
  for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
    if (!strcmp(feature, known[i].name))
      return __get_cpuid_count(known[i].leaf, known[i].part, &words[A], &words[B], &words[C],
                               &words[D]) && words[known[i].word] >> known[i].bit & 1;
  }
#elif defined __aarch64__
  if (!strcmp(feature, "neon")) return 1;
#ifdef __linux__
  if (!strcmp(feature, "dotprod")) return getauxval(AT_HWCAP) >> 20 & 1;
#endif
#endif
  return 0;
}

/* `features` ends with NULL. */
static es_status es_open_cpu(es_device *device, int threads, const char *const *features,
                             int kernels) {
  ES_REQUIRE(threads >= 0, ES_ERROR_ARGUMENT, "there cannot be %d threads", threads);
  for (; *features; features++)
    ES_REQUIRE(es_has(*features), ES_ERROR_DEVICE,
               "the kernels need %s, which this processor lacks", *features);
#ifdef _OPENMP
  if (!threads) threads = omp_get_max_threads();
#elif defined ES_OWN_THREADS
  if (!threads) threads = es_max(es_processors(), 1);
#endif
  device->threads = threads ? threads : 1;
  device->flags = calloc(kernels + 1, sizeof *device->flags);
  ES_REQUIRE(device->flags, ES_ERROR_MEMORY, "out of memory");
  return ES_OK;
}

static void es_close(es_device *device) {
#ifdef ES_POOL
  es_close_pool();
#elif defined ES_OWN_THREADS
  es_dismiss();
#endif
  free(device->flags), free(device->queue);
}

static es_status es_enter(es_device *device) { (void)device; return ES_OK; }
static es_status es_leave(es_device *device, es_status status) { (void)device; return status; }
static es_status es_wait(es_device *device, void *stream) { (void)device, (void)stream; return ES_OK; }

static es_status es_allocate(es_device *device, size_t bytes, void **data) {
  (void)device;
  ES_REQUIRE(es_aligned(data, bytes ? bytes : 1), ES_ERROR_MEMORY,
             "cannot allocate %zu bytes", bytes);
  return ES_OK;
}

static void es_release(es_device *device, void *data) { (void)device; es_free(data); }

static es_status es_copy(es_device *device, void *to, const void *from, size_t bytes, int upward) {
  (void)device, (void)upward;
  memcpy(to, from, bytes);
  return ES_OK;
}

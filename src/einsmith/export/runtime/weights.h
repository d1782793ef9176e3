/* A model's file of weights. Its first 256 bytes are a header: "EINSMITH", and then, as 64-bit
 * words, the format's version, the file's size and two sums of all that follows the header. */

#ifdef _WIN32
/* Declared here, since windows.h has macros with names that a tensor may bear. */
void *CreateFileA(const char *, unsigned long access, unsigned long sharing, void *,
                  unsigned long disposition, unsigned long flags, void *);
void *CreateFileMappingA(void *, void *, unsigned long protection, unsigned long, unsigned long,
                         const char *);
void *MapViewOfFile(void *, unsigned long access, unsigned long, unsigned long, size_t);
int GetFileSizeEx(void *, int64_t *), UnmapViewOfFile(const void *), CloseHandle(void *);
unsigned long GetLastError(void);
#else
#include <errno.h>
#include <sys/mman.h>
#endif

typedef struct { char *data; int64_t bytes; } es_mapping;

/* Where a state lies in its block, and where its first values lie in the file, or 0 for zeros. */
typedef struct { int64_t start, bytes, source; } es_state;

/* A file too short for a header is left unmapped. */
static es_status es_map_file(es_mapping *mapped, const char *path) {
#ifdef _WIN32
  enum { SHARE_ALL = 7, EXISTING = 3, READ_ONLY = 2, MAP_READ = 4 };
  void *file = CreateFileA(path, 0x80000000 /* GENERIC_READ */, SHARE_ALL, NULL, EXISTING, 0, NULL);
  ES_REQUIRE(file != (void *)-1, ES_ERROR_WEIGHTS, "cannot open %s: error %lu", path,
             GetLastError());
  int wanted = GetFileSizeEx(file, &mapped->bytes) && mapped->bytes >= ES_ALIGNMENT;
  void *section = wanted ? CreateFileMappingA(file, NULL, READ_ONLY, 0, 0, NULL) : NULL;
  if (section) mapped->data = MapViewOfFile(section, MAP_READ, 0, 0, 0), CloseHandle(section);
  CloseHandle(file);
  ES_REQUIRE(mapped->data || !wanted, ES_ERROR_WEIGHTS, "cannot map %s", path);
#else
  FILE *file = fopen(path, "rb");
  ES_REQUIRE(file, ES_ERROR_WEIGHTS, "cannot open %s: %s", path, strerror(errno));
  mapped->bytes = fseeko(file, 0, SEEK_END) ? 0 : ftello(file);
  void *data = mapped->bytes < ES_ALIGNMENT
                   ? NULL : mmap(NULL, mapped->bytes, PROT_READ, MAP_PRIVATE, fileno(file), 0);
  int cause = errno;
  fclose(file);
  ES_REQUIRE(data != MAP_FAILED, ES_ERROR_WEIGHTS, "cannot map %s: %s", path, strerror(cause));
  mapped->data = data;
#endif
  return ES_OK;
}

static void es_unmap(es_mapping *mapped) {
#ifdef _WIN32
  if (mapped->data) UnmapViewOfFile(mapped->data);
#else
  if (mapped->data) munmap(mapped->data, mapped->bytes);
#endif
}

/* `bytes` and `sums` are those of the file that was exported with this library. */
static es_status es_map_weights(es_mapping *mapped, const char *path, int64_t bytes,
                                const uint64_t *sums) {
  ES_TRY(es_map_file(mapped, path));
  const uint64_t *words = (const uint64_t *)mapped->data;
  ES_REQUIRE(words && !memcmp(words, "EINSMITH", 8), ES_ERROR_WEIGHTS,
             "%s is truncated, or is not a file of weights", path);
  ES_REQUIRE(words[1] == 1 && words[2] == (uint64_t)bytes && !memcmp(words + 3, sums, 16),
             ES_ERROR_WEIGHTS, "%s holds the weights of another export", path);
  ES_REQUIRE(mapped->bytes == bytes, ES_ERROR_WEIGHTS,
             "%s has %" PRId64 " bytes, and was exported with %" PRId64, path, mapped->bytes, bytes);
  uint64_t first = 0, second = 0;
  for (int64_t i = ES_ALIGNMENT / 8; i < bytes / 8; i++) second += first += words[i];
  ES_REQUIRE(first == sums[0] && second == sums[1], ES_ERROR_WEIGHTS, "%s is damaged", path);
  return ES_OK;
}

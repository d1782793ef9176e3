/* What GPUs share. A vendor's library is found at run time, so building needs no toolkit. */

#ifdef _WIN32
/* Declared here, since windows.h has macros with names that a tensor may bear. */
void *LoadLibraryA(const char *name), *GetProcAddress(void *library, const char *name);
#define es_open_library LoadLibraryA
#define es_symbol GetProcAddress
#define es_loader_error() "its DLL could not be loaded"
#else
#include <dlfcn.h>
#define es_open_library(name) dlopen(name, RTLD_NOW)
#define es_symbol dlsym
#define es_loader_error dlerror
#endif

#define ES_RUNS_AHEAD 1

typedef struct {
  const unsigned char *image;
  const char *entry;
  unsigned threads, shared, overlaps;
} es_kernel;

/* The first that loads. `names` ends with NULL. */
static es_status es_find_library(void **library, const char *what, const char *const *names) {
  for (; *names; names++)
    if ((*library = es_open_library(*names))) return ES_OK;
  return es_fail(ES_ERROR_DEVICE, "%s is missing: %s", what, es_loader_error());
}

/* For lists of a library's functions, each as X(name, parameters...). */
#define ES_DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define ES_FIND(name, ...) \
  ES_REQUIRE(*(void **)&device->name = es_symbol(library, #name), ES_ERROR_DEVICE, \
             ES_LIBRARY_TITLE " lacks " #name ": " ES_LIBRARY_NEED);
#define ES_CALL(name, ...) ES_TRY(es_checked(device, device->name(__VA_ARGS__), #name))

$about

#ifndef ES_${name}_H
#define ES_${name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef ES_STATUS_1
#define ES_STATUS_1
typedef enum {
  ES_OK = 0,
  ES_ERROR_ARGUMENT = 1,  /* a null pointer, or a setting out of range */
  ES_ERROR_SHAPE = 2,
  ES_ERROR_STRIDE = 3,
  ES_ERROR_ALIGNMENT = 4,
  ES_ERROR_OVERLAP = 5,   /* a tensor that is written shares memory with another */
  ES_ERROR_INDEX = 6,     /* an index that was read from data is out of bounds */
  ES_ERROR_MEMORY = 7,
  ES_ERROR_DEVICE = 8     /* the device is absent, is of another kind, or has failed */
} es_status;
#endif
$errors
#ifdef __cplusplus
extern "C" {
#endif

/* Strides count elements. Left all zero, they mean dense and row-major. */
typedef struct {
$fields
} ${name}_arguments;

/* A handle serves one thread and one stream at a time. */
typedef struct ${name}_handle ${name}_handle;

/* `$setting` is $meaning. */
es_status ${name}_create(${name}_handle **handle, int $setting);
void ${name}_destroy(${name}_handle *handle);
$functions
/* Checks the shapes and strides of the tensors that are read or updated, and sets those of the
 * tensors that are written. Gives the size of the workspace, unless `workspace_bytes` is NULL. */
es_status ${name}_prepare(${name}_arguments *arguments, size_t *workspace_bytes);

/* Checks every argument, and runs the kernels: on a GPU in the order of `stream`, without waiting.
 * `workspace` lies at a multiple of 256 bytes, or is NULL to use memory that the handle keeps. */
es_status ${name}_run(${name}_handle *handle, const ${name}_arguments *arguments,
    void *workspace, void *stream);

/* Waits for `stream`. On a GPU, this or the next run reports ES_ERROR_INDEX. */
es_status ${name}_wait(${name}_handle *handle, void *stream);

/* Why this thread's last failed call failed. */
const char *${name}_last_error(void);

/* The device's memory, for callers that have no other way to it. Each copy waits for the device. */
es_status ${name}_allocate(${name}_handle *handle, size_t bytes, void **data);
void ${name}_release(${name}_handle *handle, void *data);
es_status ${name}_upload(${name}_handle *handle, void *data, const void *host, size_t bytes);
es_status ${name}_download(${name}_handle *handle, void *host, const void *data, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif

/* The device, where it is an NVIDIA GPU. Kernels run in the GPU's primary context, which the CUDA
 * runtime and PyTorch use too. */

#include "gpu.h"

#ifndef ES_CUDA_LIBRARY
#ifdef _WIN32
#define ES_CUDA_LIBRARY "nvcuda.dll"
#else
#define ES_CUDA_LIBRARY "libcuda.so.1"
#endif
#endif
#define ES_LIBRARY_TITLE "the NVIDIA driver"
#define ES_LIBRARY_NEED "it must be for CUDA 12 or later"

/* From NVIDIA's cuda.h, with ES in place of CU. */
enum {
  ESDA_ERROR_OUT_OF_MEMORY = 2,
  ES_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  ES_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  ES_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  ES_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  ES_MEMHOSTALLOC_PORTABLE = 1,
  ES_MEMHOSTALLOC_DEVICEMAP = 2,
  ES_STREAM_CAPTURE_MODE_RELAXED = 2,
  ES_TENSOR_MAP_INTERLEAVE_NONE = 0,
  ES_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  ES_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
};

typedef struct { _Alignas(128) uint64_t opaque[16]; } es_map;
typedef struct { int id; union { int flag; uint64_t room[8]; } value; } es_attribute;
typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  es_attribute *attributes;
  unsigned count;
} es_config;

#define ES_DRIVER_API(X) \
  X(cuInit, unsigned) \
  X(cuGetErrorString, int, const char **) \
  X(cuDeviceGet, int *, int) \
  X(cuDeviceGetAttribute, int *, int, int) \
  X(cuDevicePrimaryCtxRetain, void **, int) \
  X(cuDevicePrimaryCtxRelease_v2, int) \
  X(cuCtxPushCurrent_v2, void *) \
  X(cuCtxPopCurrent_v2, void **) \
  X(cuCtxSynchronize, void) \
  X(cuStreamSynchronize, void *) \
  X(cuThreadExchangeStreamCaptureMode, int *) \
  X(cuModuleLoadData, void **, const void *) \
  X(cuModuleUnload, void *) \
  X(cuModuleGetFunction, void **, void *, const char *) \
  X(cuFuncSetAttribute, void *, int, int) \
  X(cuLaunchKernelEx, const es_config *, void *, void **, void **) \
  X(cuTensorMapEncodeTiled, es_map *, int, uint32_t, const void *, const uint64_t *, \
    const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int) \
  X(cuMemAlloc_v2, uint64_t *, size_t) \
  X(cuMemFree_v2, uint64_t) \
  X(cuMemHostAlloc, void **, size_t, unsigned) \
  X(cuMemFreeHost, void *) \
  X(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) \
  X(cuMemcpyDtoH_v2, void *, uint64_t, size_t)

typedef struct {
  ES_DRIVER_API(ES_DECLARE)
  int ordinal, mode, loaded;
  void *context;
  const es_kernel *kernels;
  struct { void *module, *function; } *code;
  int32_t *flags;  /* host memory, which the GPU reaches at the same address */
} es_device;

static es_status es_checked(es_device *device, int result, const char *call) {
  if (!result) return ES_OK;
  const char *meaning = NULL;
  device->cuGetErrorString(result, &meaning);
  return es_fail(result == ESDA_ERROR_OUT_OF_MEMORY ? ES_ERROR_MEMORY : ES_ERROR_DEVICE,
                 "%s failed: %s (%d)", call, meaning ? meaning : "unknown error", result);
}

/* Between these two the context is current, and allocating does not spoil a stream capture. */
static es_status es_enter(es_device *device) {
  ES_CALL(cuCtxPushCurrent_v2, device->context);
  device->mode = ES_STREAM_CAPTURE_MODE_RELAXED;
  device->cuThreadExchangeStreamCaptureMode(&device->mode);
  return ES_OK;
}

static es_status es_leave(es_device *device, es_status status) {
  void *popped;
  device->cuThreadExchangeStreamCaptureMode(&device->mode);
  device->cuCtxPopCurrent_v2(&popped);
  return status;
}

static es_status es_load(es_device *device, int count) {
  size_t bytes = (count + 1) * sizeof *device->flags;
  void *flags;
  ES_CALL(cuMemHostAlloc, &flags, bytes, ES_MEMHOSTALLOC_PORTABLE | ES_MEMHOSTALLOC_DEVICEMAP);
  device->flags = memset(flags, 0, bytes);
  for (int i = 0; i < count; i++) {
    const es_kernel *kernel = &device->kernels[i];
    ES_CALL(cuModuleLoadData, &device->code[i].module, kernel->image);
    device->loaded++;
    ES_CALL(cuModuleGetFunction, &device->code[i].function, device->code[i].module, kernel->entry);
    void *function = device->code[i].function;
    if (kernel->shared)
      ES_CALL(cuFuncSetAttribute, function, ES_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              kernel->shared);
  }
  return ES_OK;
}

static es_status es_open_gpu(es_device *device, int index, int capability,
                             const es_kernel *kernels, int count) {
  void *library;
  ES_TRY(es_find_library(&library, ES_LIBRARY_TITLE, (const char *[]){ES_CUDA_LIBRARY, NULL}));
  ES_DRIVER_API(ES_FIND)
  int major, minor;
  ES_CALL(cuInit, 0);
  ES_CALL(cuDeviceGet, &device->ordinal, index);
  ES_CALL(cuDeviceGetAttribute, &major, ES_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
          device->ordinal);
  ES_CALL(cuDeviceGetAttribute, &minor, ES_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
          device->ordinal);
  ES_REQUIRE(major * 10 + minor == capability, ES_ERROR_DEVICE,
             "the kernels are for sm_%d, and GPU %d is sm_%d%d", capability, index, major, minor);
  device->kernels = kernels;
  device->code = calloc(count + 1, sizeof *device->code);
  ES_REQUIRE(device->code, ES_ERROR_MEMORY, "out of memory");
  void *context;
  ES_CALL(cuDevicePrimaryCtxRetain, &context, device->ordinal);
  device->context = context;
  ES_TRY(es_enter(device));
  return es_leave(device, es_load(device, count));
}

static void es_close(es_device *device) {
  if (device->context && !es_enter(device)) {
    if (device->loaded) device->cuCtxSynchronize();
    for (int i = 0; i < device->loaded; i++) device->cuModuleUnload(device->code[i].module);
    if (device->flags) device->cuMemFreeHost(device->flags);
    es_leave(device, ES_OK);
  }
  if (device->context) device->cuDevicePrimaryCtxRelease_v2(device->ordinal);
  free(device->code);
}

static es_status es_wait(es_device *device, void *stream) {
  ES_CALL(cuStreamSynchronize, stream);
  return ES_OK;
}

static es_status es_allocate(es_device *device, size_t bytes, void **data) {
  uint64_t address;
  ES_CALL(cuMemAlloc_v2, &address, bytes ? bytes : 1);
  *data = (void *)(uintptr_t)address;
  return ES_OK;
}

static void es_release(es_device *device, void *data) {
  if (data) device->cuMemFree_v2((uintptr_t)data);
}

static es_status es_copy(es_device *device, void *to, const void *from, size_t bytes, int upward) {
  ES_CALL(cuCtxSynchronize, );
  if (upward) ES_CALL(cuMemcpyHtoD_v2, (uintptr_t)to, from, bytes);
  else ES_CALL(cuMemcpyDtoH_v2, to, (uintptr_t)from, bytes);
  ES_CALL(cuCtxSynchronize, );
  return ES_OK;
}

/* Encodes a tensor descriptor. The driver lists dimensions innermost first, and omits the
 * innermost stride. It refuses an empty tensor, which no kernel reads: that map stays blank. */
static inline es_status es_describe(es_device *device, es_map *map, const void *data, int type,
                                    int itemsize, int swizzle, int rank, const int64_t *shape,
                                    const int64_t *strides, const int64_t *box,
                                    const int64_t *box_steps) {
  uint64_t extents[5], steps[5];
  uint32_t sides[5], skips[5];
  memset(map, 0, sizeof *map);
  for (int i = 0, dim = rank - 1; i < rank; i++, dim--) {
    if (!shape[dim]) return ES_OK;
    extents[i] = shape[dim];
    sides[i] = box[dim];
    skips[i] = box_steps[dim];
    steps[i] = itemsize * (dim ? strides[dim - 1] : shape[0] * strides[0]);
  }
  ES_CALL(cuTensorMapEncodeTiled, map, type, rank, data, extents, steps, sides, skips,
          ES_TENSOR_MAP_INTERLEAVE_NONE, swizzle, ES_TENSOR_MAP_L2_PROMOTION_L2_128B,
          ES_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return ES_OK;
}

static inline es_status es_launch(es_device *device, int position, int64_t blocks,
                                  void **parameters, void *stream) {
  const es_kernel *kernel = &device->kernels[position];
  ES_REQUIRE(blocks <= INT32_MAX, ES_ERROR_SHAPE, "%s needs too many blocks", kernel->entry);
  es_attribute early = {ES_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {.room = {1}}};
  es_config config = {{blocks, 1, 1}, {kernel->threads, 1, 1}, kernel->shared, stream, &early,
                      kernel->overlaps};
  ES_CALL(cuLaunchKernelEx, &config, device->code[position].function, parameters, NULL);
  return ES_OK;
}

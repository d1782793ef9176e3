/* The device, where it is an AMD GPU. Pointers and streams are those of HIP's runtime. */

#include "gpu.h"

#ifndef ES_HIP_LIBRARY
#ifdef _WIN32
#define ES_HIP_LIBRARY "amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"
#else
#define ES_HIP_LIBRARY "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", \
                       "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"
#endif
#endif
#define ES_LIBRARY_TITLE "HIP's runtime"
#define ES_LIBRARY_NEED "it must be from ROCm 5.5 or later"

/* From AMD's hip_runtime_api.h. */
enum {
  es_hipErrorOutOfMemory = 2,
  es_hipHostMallocPortable = 1,
  es_hipHostMallocMapped = 2,
  es_hipStreamCaptureModeRelaxed = 2,
};
/* Where gcnArchName lies in a device's properties: from HIP 6 on, and before. */
enum { ES_ARCH_OFFSET = 1160, ES_OLD_ARCH_OFFSET = 396 };

#define ES_DRIVER_API(X) \
  X(hipInit, unsigned) \
  X(hipGetDevice, int *) \
  X(hipSetDevice, int) \
  X(hipDeviceSynchronize, void) \
  X(hipStreamSynchronize, void *) \
  X(hipThreadExchangeStreamCaptureMode, int *) \
  X(hipModuleLoadData, void **, const void *) \
  X(hipModuleUnload, void *) \
  X(hipModuleGetFunction, void **, void *, const char *) \
  X(hipModuleLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, void *, void **, void **) \
  X(hipMalloc, void **, size_t) \
  X(hipFree, void *) \
  X(hipHostMalloc, void **, size_t, unsigned) \
  X(hipHostFree, void *) \
  X(hipMemcpyHtoD, void *, const void *, size_t) \
  X(hipMemcpyDtoH, void *, const void *, size_t)

typedef struct {
  ES_DRIVER_API(ES_DECLARE)
  const char *(*hipGetErrorString)(int);
  int index, earlier, mode, loaded;
  const es_kernel *kernels;
  struct { void *module, *function; } *code;
  int32_t *flags;  /* host memory, which the GPU reaches at the same address */
} es_device;

static es_status es_checked(es_device *device, int result, const char *call) {
  if (!result) return ES_OK;
  return es_fail(result == es_hipErrorOutOfMemory ? ES_ERROR_MEMORY : ES_ERROR_DEVICE,
                 "%s failed: %s (%d)", call, device->hipGetErrorString(result), result);
}

/* Between these two our GPU is current, and allocating does not spoil a stream capture. */
static es_status es_enter(es_device *device) {
  ES_CALL(hipGetDevice, &device->earlier);
  ES_CALL(hipSetDevice, device->index);
  device->mode = es_hipStreamCaptureModeRelaxed;
  device->hipThreadExchangeStreamCaptureMode(&device->mode);
  return ES_OK;
}

static es_status es_leave(es_device *device, es_status status) {
  device->hipThreadExchangeStreamCaptureMode(&device->mode);
  device->hipSetDevice(device->earlier);
  return status;
}

static es_status es_load(es_device *device, int count) {
  size_t bytes = (count + 1) * sizeof *device->flags;
  void *flags;
  ES_CALL(hipHostMalloc, &flags, bytes, es_hipHostMallocPortable | es_hipHostMallocMapped);
  device->flags = memset(flags, 0, bytes);
  for (; device->loaded < count; device->loaded++)
    ES_CALL(hipModuleLoadData, &device->code[device->loaded].module,
            device->kernels[device->loaded].image);
  while (count--)
    ES_CALL(hipModuleGetFunction, &device->code[count].function, device->code[count].module,
            device->kernels[count].entry);
  return ES_OK;
}

static es_status es_check_arch(es_device *device, void *library, const char *wanted) {
  _Alignas(16) char properties[4096] = {0}, *arch = properties + ES_ARCH_OFFSET;
  int (*describe)(void *, int);
  if (!(*(void **)&describe = es_symbol(library, "hipGetDevicePropertiesR0600"))) {
    *(void **)&describe = es_symbol(library, "hipGetDeviceProperties");
    arch = properties + ES_OLD_ARCH_OFFSET;
  }
  ES_REQUIRE(describe, ES_ERROR_DEVICE, ES_LIBRARY_TITLE " lacks hipGetDeviceProperties");
  ES_TRY(es_checked(device, describe(properties, device->index), "hipGetDeviceProperties"));
  arch[strcspn(arch, ":")] = 0;
  ES_REQUIRE(!strcmp(arch, wanted), ES_ERROR_DEVICE, "the kernels are for %s, and GPU %d is %.32s",
             wanted, device->index, arch);
  return ES_OK;
}

static es_status es_open_gpu(es_device *device, int index, const char *arch,
                             const es_kernel *kernels, int count) {
  void *library;
  ES_TRY(es_find_library(&library, ES_LIBRARY_TITLE, (const char *[]){ES_HIP_LIBRARY, NULL}));
  ES_DRIVER_API(ES_FIND)
  ES_FIND(hipGetErrorString, )
  ES_CALL(hipInit, 0);
  device->index = index;
  ES_TRY(es_check_arch(device, library, arch));
  device->kernels = kernels;
  device->code = calloc(count + 1, sizeof *device->code);
  ES_REQUIRE(device->code, ES_ERROR_MEMORY, "out of memory");
  ES_TRY(es_enter(device));
  return es_leave(device, es_load(device, count));
}

static void es_close(es_device *device) {
  if (device->flags && !es_enter(device)) {
    device->hipDeviceSynchronize();
    while (device->loaded) device->hipModuleUnload(device->code[--device->loaded].module);
    device->hipHostFree(device->flags);
    es_leave(device, ES_OK);
  }
  free(device->code);
}

static es_status es_wait(es_device *device, void *stream) {
  ES_CALL(hipStreamSynchronize, stream);
  return ES_OK;
}

static es_status es_allocate(es_device *device, size_t bytes, void **data) {
  ES_CALL(hipMalloc, data, bytes ? bytes : 1);
  return ES_OK;
}

static void es_release(es_device *device, void *data) {
  if (data) device->hipFree(data);
}

static es_status es_copy(es_device *device, void *to, const void *from, size_t bytes, int upward) {
  ES_CALL(hipDeviceSynchronize, );
  if (upward) ES_CALL(hipMemcpyHtoD, to, from, bytes);
  else ES_CALL(hipMemcpyDtoH, to, from, bytes);
  ES_CALL(hipDeviceSynchronize, );
  return ES_OK;
}

static inline es_status es_launch(es_device *device, int position, int64_t blocks,
                                  void **parameters, void *stream) {
  const es_kernel *kernel = &device->kernels[position];
  ES_REQUIRE(blocks <= UINT32_MAX / kernel->threads, ES_ERROR_SHAPE, "%s needs too many threads",
             kernel->entry);
  ES_CALL(hipModuleLaunchKernel, device->code[position].function, blocks, 1, 1, kernel->threads, 1,
          1, kernel->shared, stream, parameters, NULL);
  return ES_OK;
}

/* The device, where OpenCL reaches it. A handle has its own context, and one queue that runs in
 * order. OpenCL's memory has no addresses, so an address here is a buffer's number above
 * ES_OFFSET_BITS of offset: it comes from the handle's `allocate`, and may be added to. */

#include "gpu.h"

#ifndef ES_OPENCL_LIBRARY
#define ES_OPENCL_LIBRARY "OpenCL.dll", "/System/Library/Frameworks/OpenCL.framework/OpenCL", \
                          "libOpenCL.so", "libOpenCL.so.1"
#endif
#define ES_LIBRARY_TITLE "OpenCL"
#define ES_LIBRARY_NEED "it must be version 1.2 or later"

/* From Khronos's cl.h, with ES in place of CL. */
enum {
  ES_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  ES_INVALID_BUFFER_SIZE = -61,
  ES_DEVICE_TYPE_CPU = 2,
  ES_DEVICE_TYPE_GPU = 4,
  ES_DEVICE_TYPE_ACCELERATOR = 8,
  ES_MEM_READ_WRITE = 1,
  ES_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 128,
  ES_DEVICE_SINGLE_FP_CONFIG = 0x101B,
  ES_PROGRAM_BUILD_LOG = 0x1183,
};
enum { ES_OFFSET_BITS = 40, ES_MOST_BUFFERS = 1 << 20, ES_MOST_LISTED = 64 };

#define ES_DRIVER_API(X) \
  X(clGetPlatformIDs, unsigned, void **, unsigned *) \
  X(clGetDeviceIDs, void *, uint64_t, unsigned, void **, unsigned *) \
  X(clGetDeviceInfo, void *, unsigned, size_t, void *, size_t *) \
  X(clBuildProgram, void *, unsigned, void **, const char *, void *, void *) \
  X(clGetProgramBuildInfo, void *, void *, unsigned, size_t, void *, size_t *) \
  X(clSetKernelArg, void *, unsigned, size_t, const void *) \
  X(clEnqueueNDRangeKernel, void *, void *, unsigned, const size_t *, const size_t *, \
    const size_t *, unsigned, void *, void *) \
  X(clEnqueueReadBuffer, void *, void *, unsigned, size_t, size_t, void *, unsigned, void *, \
    void *) \
  X(clEnqueueWriteBuffer, void *, void *, unsigned, size_t, size_t, const void *, unsigned, \
    void *, void *) \
  X(clFinish, void *) \
  X(clReleaseMemObject, void *) \
  X(clReleaseKernel, void *) \
  X(clReleaseProgram, void *) \
  X(clReleaseCommandQueue, void *) \
  X(clReleaseContext, void *)

/* These give an object, and their status in the last parameter. */
#define ES_MAKERS(X) \
  X(clCreateContext, void *, unsigned, void **, void *, void *, int *) \
  X(clCreateCommandQueue, void *, void *, uint64_t, int *) \
  X(clCreateBuffer, void *, uint64_t, size_t, void *, int *) \
  X(clCreateProgramWithSource, void *, unsigned, const unsigned char *const *, size_t *, int *) \
  X(clCreateKernel, void *, const char *, int *)
#define ES_DECLARE_MAKER(name, ...) void *(*name)(__VA_ARGS__);
#define ES_MAKE(object, name, ...) \
  do { \
    int result; \
    object = device->name(__VA_ARGS__, &result); \
    ES_TRY(es_checked(device, result, #name)); \
  } while (0)

/* A scalar's bytes, or with a size of 0 a tensor's address. */
typedef struct { const void *value; size_t size; } es_parameter;

typedef struct {
  ES_DRIVER_API(ES_DECLARE)
  ES_MAKERS(ES_DECLARE_MAKER)
  void *id, *context, *queue, **buffers;
  size_t room;
  int count;
  const es_kernel *kernels;
  struct { void *program, *kernel; } *code;
  void *words;      /* the error flags on the device */
  int32_t *flags;  /* and their copy, made by each wait */
} es_device;

static es_status es_checked(es_device *device, int result, const char *call) {
  (void)device;
  int scarce = result == ES_MEM_OBJECT_ALLOCATION_FAILURE || result == ES_INVALID_BUFFER_SIZE;
  ES_REQUIRE(!result, scarce ? ES_ERROR_MEMORY : ES_ERROR_DEVICE, "%s failed (%d)", call, result);
  return ES_OK;
}

static es_status es_enter(es_device *device) { (void)device; return ES_OK; }
static es_status es_leave(es_device *device, es_status status) { (void)device; return status; }

static es_status es_allocate(es_device *device, size_t bytes, void **data) {
  size_t number = 1;
  while (number < device->room && device->buffers[number]) number++;
  if (number >= device->room) {
    void **more = number < ES_MOST_BUFFERS ? calloc(2 * number, sizeof *more) : NULL;
    ES_REQUIRE(more, ES_ERROR_MEMORY, "out of memory");
    if (device->room) memcpy(more, device->buffers, device->room * sizeof *more);
    free(device->buffers);
    device->buffers = more, device->room = 2 * number;
  }
  ES_REQUIRE(!(bytes >> ES_OFFSET_BITS), ES_ERROR_MEMORY, "cannot allocate %zu bytes", bytes);
  ES_MAKE(device->buffers[number], clCreateBuffer, device->context, ES_MEM_READ_WRITE,
          bytes / 16 * 16 + 16, NULL);
  *data = (void *)(number << ES_OFFSET_BITS);
  return ES_OK;
}

static es_status es_locate(es_device *device, const void *data, void **buffer, int64_t *offset) {
  size_t number = (size_t)data >> ES_OFFSET_BITS;
  *buffer = number < device->room ? device->buffers[number] : NULL;
  *offset = (size_t)data - (number << ES_OFFSET_BITS);
  ES_REQUIRE(*buffer || !data, ES_ERROR_ARGUMENT, "an address is not from this handle's allocate");
  return ES_OK;
}

static void es_release(es_device *device, void *data) {
  size_t number = (size_t)data >> ES_OFFSET_BITS;
  if (number >= device->room || !device->buffers[number]) return;
  device->clReleaseMemObject(device->buffers[number]);
  device->buffers[number] = NULL;
}

static es_status es_copy(es_device *device, void *to, const void *from, size_t bytes, int upward) {
  void *buffer, *queue = device->queue;
  int64_t offset;
  ES_TRY(es_locate(device, upward ? to : from, &buffer, &offset));
  if (upward) ES_CALL(clEnqueueWriteBuffer, queue, buffer, 1, offset, bytes, from, 0, NULL, NULL);
  else ES_CALL(clEnqueueReadBuffer, queue, buffer, 1, offset, bytes, to, 0, NULL, NULL);
  return ES_OK;
}

/* Devices count from 0: the GPUs of every platform, then accelerators, then CPUs. */
static es_status es_choose(es_device *device, int index) {
  const uint64_t types[] = {ES_DEVICE_TYPE_GPU, ES_DEVICE_TYPE_ACCELERATOR, ES_DEVICE_TYPE_CPU};
  void *platforms[ES_MOST_LISTED], *ids[ES_MOST_LISTED];
  unsigned count = 0, listed, seen = 0;
  device->clGetPlatformIDs(ES_MOST_LISTED, platforms, &count);
  for (int type = 0; type < 3; type++)
    for (int i = 0; i < es_min(count, ES_MOST_LISTED); i++)
      if (!device->clGetDeviceIDs(platforms[i], types[type], ES_MOST_LISTED, ids, &listed))
        for (int j = 0; j < es_min(listed, ES_MOST_LISTED); j++)
          if (seen++ == (unsigned)index) device->id = ids[j];
  ES_REQUIRE(device->id, ES_ERROR_DEVICE, "there is no device %d: OpenCL sees %u", index, seen);
  return ES_OK;
}

static es_status es_build(es_device *device, int position, const char *options) {
  const es_kernel *kernel = &device->kernels[position];
  void **program = &device->code[position].program;
  ES_MAKE(*program, clCreateProgramWithSource, device->context, 1, &kernel->image, NULL);
  if (device->clBuildProgram(*program, 1, &device->id, options, NULL, NULL)) {
    char log[8192] = "";
    device->clGetProgramBuildInfo(*program, device->id, ES_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
    return es_fail(ES_ERROR_DEVICE, "OpenCL could not build %s: %.400s", kernel->entry, log);
  }
  ES_MAKE(device->code[position].kernel, clCreateKernel, *program, kernel->entry);
  return ES_OK;
}

static es_status es_open_gpu(es_device *device, int index, const es_kernel *kernels, int count) {
  void *library;
  uint64_t rounding = 0;
  ES_TRY(es_find_library(&library, ES_LIBRARY_TITLE, (const char *[]){ES_OPENCL_LIBRARY, NULL}));
  ES_DRIVER_API(ES_FIND)
  ES_MAKERS(ES_FIND)
  ES_TRY(es_choose(device, index));
  device->code = calloc(count + 1, sizeof *device->code);
  device->flags = calloc(2 * count + 1, sizeof *device->flags); /* the second half stays zero */
  ES_REQUIRE(device->code && device->flags, ES_ERROR_MEMORY, "out of memory");
  device->kernels = kernels, device->count = count;
  ES_MAKE(device->context, clCreateContext, NULL, 1, &device->id, NULL, NULL);
  ES_MAKE(device->queue, clCreateCommandQueue, device->context, device->id, 0);
  ES_CALL(clGetDeviceInfo, device->id, ES_DEVICE_SINGLE_FP_CONFIG, sizeof rounding, &rounding, NULL);
  for (int i = 0; i < count; i++)
    ES_TRY(es_build(device, i, rounding & ES_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
                                   ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w"));
  ES_TRY(es_allocate(device, 4 * count + 4, &device->words));
  return es_copy(device, device->words, device->flags, 4 * count + 4, 1);
}

static void es_close(es_device *device) {
  if (device->queue) device->clFinish(device->queue), device->clReleaseCommandQueue(device->queue);
  for (int i = 0; i < device->count; i++) {
    if (device->code[i].kernel) device->clReleaseKernel(device->code[i].kernel);
    if (device->code[i].program) device->clReleaseProgram(device->code[i].program);
  }
  for (size_t i = 1; i < device->room; i++) es_release(device, (void *)(i << ES_OFFSET_BITS));
  if (device->context) device->clReleaseContext(device->context);
  free(device->buffers), free(device->code), free(device->flags);
}

static es_status es_wait(es_device *device, void *stream) {
  (void)stream;
  size_t bytes = 4 * device->count;
  if (!bytes) return ES_OK;
  ES_TRY(es_copy(device, device->flags, device->words, bytes, 0));
  return es_copy(device, device->words, device->flags + device->count, bytes, 1);
}

static inline es_status es_launch(es_device *device, int position, int64_t blocks,
                                  const es_parameter *parameters, int count, void *stream) {
  void *kernel = device->code[position].kernel, *buffer;
  ES_REQUIRE(!stream, ES_ERROR_ARGUMENT, "on OpenCL the stream must be NULL");
  for (int i = 0, at = 0; i < count; i++) {
    int64_t offset;
    if (parameters[i].size) {
      ES_CALL(clSetKernelArg, kernel, at++, parameters[i].size, parameters[i].value);
      continue;
    }
    ES_TRY(es_locate(device, parameters[i].value, &buffer, &offset));
    ES_CALL(clSetKernelArg, kernel, at++, sizeof buffer, &buffer);
    ES_CALL(clSetKernelArg, kernel, at++, sizeof offset, &offset);
  }
  size_t threads = device->kernels[position].threads, all = blocks * threads;
  ES_CALL(clEnqueueNDRangeKernel, device->queue, kernel, 1, NULL, &all, &threads, 0, NULL, NULL);
  return ES_OK;
}

/* A stand-in for libcuda, compiled against NVIDIA's own header. It keeps the rules that cuda.h
 * states, uses host memory for the device's, and hands each launch to a hook. */
#define _GNU_SOURCE
#include <cuda.h>
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#undef cuEventElapsedTime

enum { DEVICES = 2, SHARED_LIMIT = 232448, DEFAULT_SHARED = 49152, DEPTH = 16 };

struct CUctx_st { int device; };
struct CUmod_st { CUcontext context; int id; };
struct CUfunc_st { CUmodule module; int shared_limit; };
struct CUstream_st { int capturing, mode; double seconds; };
struct CUevent_st { double at; };
struct CUgraph_st { double seconds; };
struct CUgraphExec_st { double seconds; };

/* What the mock puts in a tensor map. */
struct map {
    uint64_t address, dims[5], strides[5];
    uint32_t box[5], type, rank, swizzle;
};

static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static __thread CUcontext stack[DEPTH];
static __thread int depth;
static __thread CUstreamCaptureMode thread_mode;
static int global_captures;
static double now;

int mock_version = 13000, mock_major = 9, mock_minor = 0, mock_init_status, mock_launch_status;
int mock_modules, mock_encodings, mock_allocations, mock_objects, mock_captured;
double mock_kernel_seconds = 3e-6, mock_gap_seconds = 5e-6;
int (*mock_on_load)(const void *image, const char *name);
int (*mock_on_launch)(int id, const CUlaunchConfig *config, void **parameters);

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT() if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT
#define UNSAFE_IN_CAPTURE() \
    IN_CONTEXT(); \
    if (global_captures && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED) \
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

static void *object(size_t size) { mock_objects++; return calloc(1, size); }
static CUresult destroy(void *object) { REQUIRE(object); mock_objects--; free(object); return 0; }
static void *aligned(size_t size) {
    size = (size + 255) / 256 * 256;
    void *memory = aligned_alloc(256, size);
    return memory ? memset(memory, 0xCD, size) : NULL;
}

CUresult cuInit(unsigned flags) { REQUIRE(!flags); return mock_init_status; }
CUresult cuDriverGetVersion(int *version) { *version = mock_version; return 0; }
CUresult cuGetErrorName(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE"
          : error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    REQUIRE(*text);
    return 0;
}
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "the mock refused"; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(ordinal >= 0 && ordinal < DEVICES);
    *device = ordinal;
    return 0;
}
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    strncpy(name, device ? "Mock B" : "Mock A", size);
    return 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = mock_major; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = mock_minor; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 66; return 0;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 1000000; return 0;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 4000; return 0;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 1 << 20; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_LIMIT; return 0;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &contexts[device];
    return 0;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && depth + 1 < DEPTH);
    stack[++depth] = context;
    return 0;
}
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT(); *context = stack[depth--]; return 0; }
CUresult cuCtxSynchronize(void) { UNSAFE_IN_CAPTURE(); return 0; }
CUresult cuStreamSynchronize(CUstream stream) { UNSAFE_IN_CAPTURE(); return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return 0;
}

/* The CUDA release that built a cubin, from its note; 0 for the older form, which has none. */
static int built_by(const Elf64_Ehdr *image) {
    static const char note[] = "Cuda compilation tools, release ";
    const char *found = memmem(image, image->e_shoff, note, sizeof note - 1);
    return found ? atoi(found + sizeof note - 1) : 0;
}

static __thread const void *last_image;
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    UNSAFE_IN_CAPTURE();
    if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
    if (built_by(image) > mock_version / 1000) return CUDA_ERROR_INVALID_IMAGE;
    *module = calloc(1, sizeof **module);
    (*module)->context = stack[depth];
    last_image = image;
    mock_modules++;
    return 0;
}
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT(); mock_modules--; free(module); return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    module->id = mock_on_load ? mock_on_load(last_image, name) : 0;
    if (module->id < 0) return CUDA_ERROR_NOT_FOUND;
    *function = calloc(1, sizeof **function);
    **function = (struct CUfunc_st){module, DEFAULT_SHARED};
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    *value = 0;
    return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= SHARED_LIMIT);
    function->shared_limit = value;
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    IN_CONTEXT();
    if (function->module->context != stack[depth]) return CUDA_ERROR_INVALID_HANDLE;
    REQUIRE(!extra && config->gridDimX && config->gridDimY == 1 && config->gridDimZ == 1);
    REQUIRE(config->blockDimX % 32 == 0 && config->blockDimY == 1 && config->blockDimZ == 1);
    REQUIRE(config->sharedMemBytes <= (unsigned)function->shared_limit);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        REQUIRE(config->attrs[i].value.programmaticStreamSerializationAllowed == 1);
    }
    if (mock_launch_status) return mock_launch_status;
    if (config->hStream && config->hStream->capturing) {
        config->hStream->seconds += mock_kernel_seconds;
        mock_captured++;
        return 0;
    }
    now += mock_kernel_seconds + mock_gap_seconds;
    return mock_on_launch ? mock_on_launch(function->module->id, config, parameters) : 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const unsigned sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    IN_CONTEXT();
    REQUIRE((uintptr_t)result % 64 == 0 && address && (uintptr_t)address % 16 == 0);
    REQUIRE(rank >= 1 && rank <= 5 && type <= CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
    REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
    REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
    REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    unsigned row = box[0] * sizes[type];
    REQUIRE(row % 16 == 0 && (!swizzle || row <= 16u << swizzle));
    struct map map = {(uintptr_t)address, .type = type, .rank = rank, .swizzle = swizzle};
    for (unsigned i = 0; i < rank; i++) {
        REQUIRE(dims[i] && dims[i] <= 1ull << 32 && box[i] && box[i] <= 256);
        REQUIRE(steps[i] && steps[i] <= (i ? 8 : 1));
        REQUIRE(!i || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
        map.dims[i] = dims[i];
        map.box[i] = box[i];
        map.strides[i] = i ? strides[i - 1] : sizes[type];
    }
    _Static_assert(sizeof map <= sizeof *result, "the mock's map must fit");
    memcpy(result, &map, sizeof map);
    mock_encodings++;
    return 0;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    UNSAFE_IN_CAPTURE();
    REQUIRE(size);
    if (size >> 36) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (uintptr_t)aligned(size);
    mock_allocations++;
    return 0;
}
CUresult cuMemFree(CUdeviceptr address) {
    UNSAFE_IN_CAPTURE();
    mock_allocations--;
    free((void *)address);
    return 0;
}
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    UNSAFE_IN_CAPTURE();
    REQUIRE(size && flags & CU_MEMHOSTALLOC_DEVICEMAP);
    *address = aligned(size);
    return 0;
}
CUresult cuMemFreeHost(void *address) { UNSAFE_IN_CAPTURE(); free(address); return 0; }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *address, unsigned flags) {
    REQUIRE(!flags);
    *mapped = (uintptr_t)address;
    return 0;
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
    UNSAFE_IN_CAPTURE();
    memcpy((void *)target, source, size);
    return 0;
}
CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
    UNSAFE_IN_CAPTURE();
    memcpy(target, (void *)source, size);
    return 0;
}
CUresult cuMemsetD8(CUdeviceptr target, unsigned char byte, size_t size) {
    IN_CONTEXT();
    memset((void *)target, byte, size);
    return 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    *stream = calloc(1, sizeof **stream);
    return 0;
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT(); free(stream); return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT();
    *status = stream && stream->capturing;
    return 0;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(stream && !stream->capturing);
    *stream = (struct CUstream_st){1, mode, 0};
    global_captures += mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    return 0;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    REQUIRE(stream->capturing);
    stream->capturing = 0;
    global_captures -= stream->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    *graph = object(sizeof **graph);
    (*graph)->seconds = stream->seconds;
    return 0;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT();
    *made = object(sizeof **made);
    (*made)->seconds = graph->seconds;
    return 0;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT();
    now += graph->seconds + mock_gap_seconds;
    return 0;
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(!(flags & CU_EVENT_DISABLE_TIMING));
    *event = object(sizeof **event);
    return 0;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    REQUIRE(!stream || !stream->capturing);
    event->at = now;
    return 0;
}
CUresult cuEventSynchronize(CUevent event) { return 0; }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) {
    *milliseconds = 1000 * (stop->at - start->at);
    return 0;
}
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

/* A stand-in for libamdhip64, compiled against AMD's own header. It keeps the rules that the header
 * states, uses host memory for the device's, and hands each launch to a hook. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#undef hipGetDeviceProperties
#include <hip/hip_deprecated.h>

enum { DEVICES = 2, SHARED_LIMIT = 65536 };

struct ihipModule_t { int device; const void *image; };
struct ihipModuleSymbol_t { int device, id; };
struct ihipStream_t { int capturing; double seconds; };
struct ihipEvent_t { double at; };
struct ihipGraph { double seconds; };
struct hipGraphExec { double seconds; };

/* What the hook is told of a launch, laid out as NVIDIA's CUlaunchConfig. */
struct launch { unsigned grid[3], block[3], shared; void *stream, *attributes; unsigned count; };

static __thread int current;
static __thread hipStreamCaptureMode thread_mode;
static double now;

char mock_name[64] = "Mock AMD", mock_arch[64] = "gfx942:sramecc+:xnack-";
int mock_init_status, mock_launch_status, mock_last_error, mock_units = 152;
int mock_modules, mock_allocations, mock_objects;
double mock_kernel_seconds = 3e-6, mock_gap_seconds = 5e-6;
int (*mock_on_load)(const void *image, const char *name);
int (*mock_on_launch)(int id, const struct launch *launch, void **parameters);

#define FAIL_IF(condition, error) if (condition) return mock_last_error = error
#define REQUIRE(condition) FAIL_IF(!(condition), hipErrorInvalidValue)
#define VALID(device) FAIL_IF(device < 0 || device >= DEVICES, hipErrorInvalidDevice)

static void *object(size_t size) { mock_objects++; return calloc(1, size); }
static hipError_t destroy(void *object) { REQUIRE(object); mock_objects--; free(object); return 0; }
static hipError_t allocate(void **memory, size_t size) {
    FAIL_IF(size >> 36, hipErrorOutOfMemory);
    size = (size + 255) / 256 * 256;
    *memory = size ? memset(aligned_alloc(256, size), 0xCD, size) : NULL;
    return 0;
}

hipError_t hipInit(unsigned flags) { REQUIRE(!flags); return mock_init_status; }
const char *hipGetErrorName(hipError_t error) {
    return error == hipErrorNoDevice ? "hipErrorNoDevice" : "hipErrorUnknown";
}
const char *hipGetErrorString(hipError_t error) { return "the mock refused"; }
hipError_t hipGetLastError(void) { int error = mock_last_error; mock_last_error = 0; return error; }
hipError_t hipGetDeviceCount(int *count) { *count = DEVICES; return 0; }
hipError_t hipDeviceGet(hipDevice_t *device, int index) { VALID(index); *device = index; return 0; }
hipError_t hipGetDevice(int *device) { *device = current; return 0; }
hipError_t hipSetDevice(int device) { VALID(device); current = device; return 0; }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) {
    strncpy(name, mock_name, size);
    return 0;
}
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: *value = mock_units; return 0;
    case hipDeviceAttributeL2CacheSize: *value = 1 << 23; return 0;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = SHARED_LIMIT; return 0;
    default: return hipErrorInvalidValue;
    }
}

#define PROPERTIES(name, type) \
    hipError_t name(type *properties, int device) { \
        VALID(device); \
        memset(properties, 1, sizeof *properties); \
        strcpy(properties->gcnArchName, mock_arch); \
        return 0; \
    }
PROPERTIES(hipGetDeviceProperties, hipDeviceProp_tR0000)
#ifndef BEFORE_HIP_6
PROPERTIES(hipGetDevicePropertiesR0600, hipDeviceProp_tR0600)
#endif

hipError_t hipDeviceSynchronize(void) { return 0; }
hipError_t hipStreamSynchronize(hipStream_t stream) { return 0; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    hipStreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return 0;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    enum { MACHINE = 18, AMDGPU = 224 };
    const unsigned char *bytes = image;
    FAIL_IF(memcmp(image, "\177ELF", 4) || bytes[MACHINE] != AMDGPU, hipErrorInvalidImage);
    *module = malloc(sizeof **module);
    **module = (struct ihipModule_t){current, image};
    mock_modules++;
    return 0;
}
hipError_t hipModuleUnload(hipModule_t module) { mock_modules--; free(module); return 0; }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    int id = mock_on_load(module->image, name);
    FAIL_IF(id < 0, hipErrorNotFound);
    *function = malloc(sizeof **function);
    **function = (struct ihipModuleSymbol_t){module->device, id};
    return 0;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
    FAIL_IF(function->device != current, hipErrorInvalidDevice);
    REQUIRE(!extra && gx && gy == 1 && gz == 1 && bx && bx <= 1024 && by == 1 && bz == 1);
    REQUIRE(shared <= SHARED_LIMIT && (uint64_t)gx * bx >> 32 == 0);
    FAIL_IF(mock_launch_status, mock_launch_status);
    if (stream && stream->capturing) return stream->seconds += mock_kernel_seconds, 0;
    now += mock_kernel_seconds + mock_gap_seconds;
    struct launch launch = {{gx, gy, gz}, {bx, by, bz}, shared, stream};
    return mock_on_launch ? mock_on_launch(function->id, &launch, parameters) : 0;
}

hipError_t hipMalloc(void **memory, size_t size) {
    hipError_t error = allocate(memory, size);
    mock_allocations += !error;
    return error;
}
hipError_t hipFree(void *memory) { mock_allocations--; free(memory); return 0; }
hipError_t hipHostMalloc(void **memory, size_t size, unsigned flags) {
    REQUIRE(flags == (hipHostMallocPortable | hipHostMallocMapped));
    return allocate(memory, size);
}
hipError_t hipHostFree(void *memory) { free(memory); return 0; }
hipError_t hipHostGetDevicePointer(void **mapped, void *memory, unsigned flags) {
    REQUIRE(!flags);
    *mapped = memory;
    return 0;
}
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, const void *from, size_t size) {
    return memcpy(to, from, size), 0;
}
hipError_t hipMemcpyDtoH(void *to, hipDeviceptr_t from, size_t size) {
    return memcpy(to, from, size), 0;
}
hipError_t hipMemsetD8(hipDeviceptr_t to, unsigned char byte, size_t size) {
    return memset(to, byte, size), 0;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    REQUIRE(flags == hipStreamNonBlocking);
    *stream = calloc(1, sizeof **stream);
    return 0;
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    REQUIRE(stream && !stream->capturing && mode == hipStreamCaptureModeRelaxed);
    *stream = (struct ihipStream_t){1, 0};
    return 0;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    REQUIRE(stream->capturing--);
    (*graph = object(sizeof **graph))->seconds = stream->seconds;
    return 0;
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *made, hipGraph_t graph,
                                        unsigned long long flags) {
    (*made = object(sizeof **made))->seconds = graph->seconds;
    return 0;
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
    now += graph->seconds + mock_gap_seconds;
    return 0;
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { return destroy(graph); }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    REQUIRE(flags == hipEventDefault);
    *event = object(sizeof **event);
    return 0;
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { event->at = now; return 0; }
hipError_t hipEventSynchronize(hipEvent_t event) { return 0; }
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    *milliseconds = 1000 * (stop->at - start->at);
    return 0;
}
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }

/* What a library with host code of its own calls. Its kernels are recorded, and not run. */
static __thread struct launch pushed;
struct launch mock_hosted[16];
int mock_hosted_count;

void **__hipRegisterFatBinary(const void *binary) { static void *handle; return &handle; }
void __hipUnregisterFatBinary(void **handle) {}
void __hipRegisterFunction(void) {}
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared, hipStream_t stream) {
    pushed = (struct launch){{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared, stream};
    return 0;
}
hipError_t __hipPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, hipStream_t *stream) {
    return 0;
}
hipError_t hipLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters,
                           size_t shared, hipStream_t stream) {
    mock_hosted[mock_hosted_count++ % 16] = pushed;
    return 0;
}
hipError_t hipPeekAtLastError(void) { return mock_last_error; }
hipError_t hipMemsetAsync(void *to, int byte, size_t size, hipStream_t stream) {
    return memset(to, byte, size), 0;
}

/* A GPU that accepts every call and computes nothing.
 *
 * Preloaded, it takes the place of the CUDA driver, the runtime and cuBLAS, so that torch, its allocator, Inductor
 * and Triton all run unchanged. Device memory is a range of addresses with nothing behind it, and reads as zeros.
 * driver.py makes every function that is not defined here return success.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HANDLE ((void *)0x1000)
#define MAX_BLOCKS 4096
#define NO_INIT __attribute__((no_instrument_function))

atomic_long host_syncs; /* how often the host has waited for the device */

int succeed(void) { return 0; }

/* Forks. The first call initialises the driver, and a process forked after that cannot use the card.
 * -finstrument-functions makes every function but those marked NO_INIT call the two hooks. */

static void *first_call;
static int is_bad_fork;

NO_INIT void __cyg_profile_func_enter(void *function, void *caller) { if (!first_call) first_call = function; }
NO_INIT void __cyg_profile_func_exit(void *function, void *caller) {}
NO_INIT static void after_fork(void) { is_bad_fork = first_call != NULL; }
NO_INIT __attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

static int initialise(void) {
    Dl_info call;
    if (!is_bad_fork) return 0;
    if (dladdr(first_call, &call)) fprintf(stderr, "%s was called before the fork\n", call.dli_sname);
    return cudaErrorInitializationError; /* the number of CUDA_ERROR_NOT_INITIALIZED too */
}

CUresult cuInit(unsigned flags) { return initialise(); }

/* The card */

static long fact(const char *name) { return atol(getenv(name)); }

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return fact("CARD_ARCH") / 10;
    case cudaDevAttrComputeCapabilityMinor: return fact("CARD_ARCH") % 10;
    case cudaDevAttrMultiProcessorCount: return fact("CARD_PROCESSORS");
    case cudaDevAttrMaxThreadsPerMultiProcessor: return fact("CARD_THREADS");
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return fact("CARD_SHARED_MEMORY");
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return fact("CARD_SHARED_MEMORY") + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    default: return 0;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .totalGlobalMem = fact("CARD_MEMORY"),
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .maxBlocksPerMultiProcessor = 24,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .l2CacheSize = 32 << 20,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    strncpy(card->name, getenv("CARD_NAME"), sizeof card->name - 1);
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) { *value = attribute(which); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = attribute(which); return 0; }
cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return initialise(); }
cudaError_t cudaGetDevice(int *device) { *device = 0; return initialise(); }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = 0; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 0; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = HANDLE; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { *active = 1; return 0; }
NO_INIT cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
NO_INIT cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
NO_INIT const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

NO_INIT const char *cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorInitializationError) return "initialization error";
    return error == cudaErrorNotReady ? "device not ready" : "out of memory";
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

/* Memory. torch's allocator holds its own lock around these. */

static size_t block_sizes[MAX_BLOCKS], used;

static int is_on_device(const void *address) {
    return (uintptr_t)address >> 48 == 1; /* above all that a process can map */
}

cudaError_t cudaMalloc(void **address, size_t size) {
    if (used + size > fact("CARD_MEMORY") - fact("CARD_MEMORY_TAKEN")) return cudaErrorMemoryAllocation;
    size_t block = 0;
    while (block_sizes[block]) block++;
    used += block_sizes[block] = size;
    *address = (void *)((1ul << 48) + (block << 36));
    return 0;
}

cudaError_t cudaFree(void *address) {
    if (is_on_device(address)) {
        size_t block = (uintptr_t)address >> 36 & (MAX_BLOCKS - 1);
        used -= block_sizes[block];
        block_sizes[block] = 0;
    }
    return 0;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { *total = fact("CARD_MEMORY"); *free = *total - used; return 0; }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { *address = malloc(size); return 0; }
cudaError_t cudaFreeHost(void *address) { free(address); return 0; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (!is_on_device(to)) memset(to, 0, size);
    return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *about, const void *address) {
    *about = (struct cudaPointerAttributes){.type = is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
    return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    *(CUdeviceptr *)value = address;
    return is_on_device((void *)address) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

/* Waiting. As on a real card, an event is complete only once the host has waited after recording it. */

struct CUevent_st { long recorded_at; };

static cudaError_t wait_for_device(void) { host_syncs++; return 0; }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = calloc(1, sizeof **event); return 0; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { event->recorded_at = host_syncs; return 0; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return event->recorded_at < host_syncs ? 0 : cudaErrorNotReady; }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = 5; return cudaEventQuery(end); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { *status = 0; return 0; }

/* Kernels */

CUresult cuModuleLoad(CUmodule *module, const char *file) { *module = HANDLE; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = HANDLE; return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { *function = HANDLE; return 0; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *about, const void *function) {
    int arch = fact("CARD_ARCH");
    *about = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = arch, .binaryVersion = arch};
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *function, int threads,
                                                                   size_t shared, unsigned flags) {
    *count = 2;
    return 0;
}

int cublasCreate_v2(void **handle) { *handle = HANDLE; return 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

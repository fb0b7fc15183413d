// A stand-in for libcudart, on which a CUDA build of torch runs its host code without a GPU.
//
// - There are two devices. Their memory is host memory, a copy happens at once, and a kernel is only logged.
// - It keeps the rules that kvtier could break: on contexts, registrations, allocations and graph captures.
// - With a simulated bus, a copy moves no bytes and takes time, which events report.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>

namespace {

constexpr int DEVICES = 2;
constexpr size_t DEVICE_BYTES = size_t{80} << 30;

struct Range {
    size_t bytes;
    int device;
};
using Ranges = std::map<const char *, Range>;

struct State {
    std::recursive_mutex lock;
    Ranges on_device, pinned;
    std::map<const void *, const char *> kernel_names;
    std::map<const void *, double> ends_s;  // when a stream's work ends, or an event passes
    std::string log;
    bool has_context[DEVICES] = {};
    bool is_full = false, is_logging = false;
    int refusals = 0;
    double bus_bytes_per_s = 0, bus_free_s[2] = {};
    cudaStream_t captured = nullptr;
    bool is_capture_void = false;
    uintptr_t last_handle = 0x1000;
};

// Never destroyed, since torch's own destructors call the runtime at exit.
State &state() {
    static State *only = new State;
    return *only;
}

struct Launch {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};

thread_local int current_device;
thread_local cudaError_t last_error;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local Launch launch;

#define LOCKED std::lock_guard<std::recursive_mutex> guard(state().lock)

double now_s() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void log_call(const char *name, const std::string &detail = "", size_t bytes = 0) {
    LOCKED;
    if (state().is_logging) state().log += std::string(name) + "\t" + detail + "\t" + std::to_string(bytes) + "\n";
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <typename Handle>
cudaError_t new_handle(Handle *handle) {
    LOCKED;
    *handle = reinterpret_cast<Handle>(state().last_handle += 64);
    return cudaSuccess;
}

// As since CUDA 12, cudaSetDevice and every call that needs a context make one on the thread's device.
void need_context(const char *call) {
    LOCKED;
    if (!state().has_context[current_device]) log_call("context", call, current_device);
    state().has_context[current_device] = true;
}

// A call that a capture forbids to every thread that is not in relaxed mode.
void unsafe_call(const char *call, const std::string &detail = "", size_t bytes = 0) {
    LOCKED;
    log_call(call, detail, bytes);
    if (state().captured && capture_mode != cudaStreamCaptureModeRelaxed) state().is_capture_void = true;
}

const Ranges::value_type *range_of(const Ranges &ranges, const void *pointer) {
    auto address = static_cast<const char *>(pointer);
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return nullptr;
    auto &found = *std::prev(after);
    return address < found.first + found.second.bytes ? &found : nullptr;
}

std::string kind_of(const void *pointer) {
    return range_of(state().on_device, pointer) ? "device" : range_of(state().pinned, pointer) ? "pinned" : "pageable";
}

bool leaves_its_range(const void *pointer, size_t bytes) {
    for (auto ranges : {&state().on_device, &state().pinned})
        if (auto found = range_of(*ranges, pointer))
            return static_cast<const char *>(pointer) + bytes > found->first + found->second.bytes;
    return false;
}

cudaError_t allocate(Ranges &ranges, void **pointer, size_t bytes) {
    *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    ranges[static_cast<char *>(*pointer)] = {bytes, current_device};
    return cudaSuccess;
}

cudaError_t release(Ranges &ranges, void *pointer) {
    LOCKED;
    if (auto found = ranges.extract(static_cast<char *>(pointer))) munmap(pointer, found.mapped().bytes);
    return cudaSuccess;
}

double end_of(const void *handle) {
    LOCKED;
    auto found = state().ends_s.find(handle);
    return found == state().ends_s.end() ? 0 : found->second;
}

cudaError_t sleep_until(double end_s) {
    std::this_thread::sleep_for(std::chrono::duration<double>(end_s - now_s()));
    return cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

extern "C" {

// What the tests control.

// Return the calls since the last time, a line each. Nothing is logged before the first time.
const char *stand_in_take_log() {
    LOCKED;
    static std::string taken;
    taken = std::move(state().log);
    state().log.clear();
    state().is_logging = true;
    return taken.c_str();
}
void stand_in_set_full(int is_full) { state().is_full = is_full; }
void stand_in_refuse_registrations(int count) { state().refusals = count; }
void stand_in_simulate_bus(double bytes_per_s) { state().bus_bytes_per_s = bytes_per_s; }
int stand_in_has_context(int device) { return state().has_context[device]; }

// Devices and errors.

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = state().has_context[device];
    return 0;
}
int cuCtxGetCurrent(void **context) {
    *context = &state();
    return 0;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    *function = reinterpret_cast<void *>(succeed);
    if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = reinterpret_cast<void *>(cuDevicePrimaryCtxGetState);
    if (!strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void *>(cuCtxGetCurrent);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = DEVICES, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
    current_device = device;
    need_context(__func__);
    return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
    *card = {};
    strcpy(card->name, "stand-in runtime, no GPU");
    card->major = 9;
    card->totalGlobalMem = DEVICE_BYTES;
    card->multiProcessorCount = 132;
    card->warpSize = card->maxBlocksPerMultiProcessor = 32;
    card->maxThreadsPerMultiProcessor = 2048;
    card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
    card->maxThreadsDim[2] = 64;
    card->maxGridSize[0] = INT32_MAX;
    card->maxGridSize[1] = card->maxGridSize[2] = UINT16_MAX;
    card->sharedMemPerBlock = 48 << 10;
    card->regsPerMultiprocessor = 64 << 10;
    return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return *value = 9, cudaSuccess;
        case cudaDevAttrComputeCapabilityMinor: return *value = 0, cudaSuccess;
        case cudaDevAttrMultiProcessorCount: return *value = 132, cudaSuccess;
        default: return *value = 64 << 10, cudaSuccess;
    }
}
cudaError_t cudaDeviceGetPCIBusId(char *address, int length, int device) {
    snprintf(address, length, "0000:%02X:00.0", 0xFA + device);
    return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}
const char *cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "the stand-in runtime refuses this";
}

// Memory.

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = DEVICE_BYTES;
    *free_bytes = state().is_full ? 0 : DEVICE_BYTES;
    return cudaSuccess;
}
cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    LOCKED;
    need_context(__func__);
    unsafe_call("allocation", "device", bytes);
    return state().is_full ? fail(cudaErrorMemoryAllocation) : allocate(state().on_device, pointer, bytes);
}
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) {
    LOCKED;
    need_context(__func__);
    unsafe_call("allocation", "pinned", bytes);
    return allocate(state().pinned, pointer, bytes);
}
cudaError_t cudaFree(void *pointer) { return release(state().on_device, pointer); }
cudaError_t cudaFreeHost(void *pointer) { return release(state().pinned, pointer); }
cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned) {
    LOCKED;
    need_context(__func__);
    unsafe_call("registration", "", bytes);
    if (state().refusals > 0) return state().refusals--, fail(cudaErrorMemoryAllocation);
    if (range_of(state().pinned, pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
    state().pinned[static_cast<char *>(pointer)] = {bytes, current_device};
    return cudaSuccess;
}
cudaError_t cudaHostUnregister(void *pointer) {
    LOCKED;
    need_context(__func__);
    unsafe_call("unregistration");
    return state().pinned.erase(static_cast<char *>(pointer)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    LOCKED;
    *attributes = {};
    if (auto found = range_of(state().on_device, pointer)) {
        attributes->type = cudaMemoryTypeDevice;
        attributes->device = found->second.device;
    } else if (range_of(state().pinned, pointer)) {
        attributes->type = cudaMemoryTypeHost;
    }
    return cudaSuccess;
}
cudaError_t cudaMemcpy2DAsync(void *dest, size_t dest_pitch, const void *source, size_t source_pitch, size_t width,
                              size_t rows, cudaMemcpyKind, cudaStream_t stream) {
    {
        LOCKED;
        need_context(__func__);
        std::string from = kind_of(source), to = kind_of(dest);
        if (width > std::min(dest_pitch, source_pitch)) return fail(cudaErrorInvalidPitchValue);
        if (leaves_its_range(dest, (rows - 1) * dest_pitch + width) ||
            leaves_its_range(source, (rows - 1) * source_pitch + width))
            return fail(cudaErrorInvalidValue);
        log_call("copy", from + " to " + to, width * rows);
        if (state().bus_bytes_per_s) {
            double &free_s = state().bus_free_s[to == "device"], &end_s = state().ends_s[stream];
            if (from != to) free_s = end_s = std::max({now_s(), free_s, end_s}) + width * rows / state().bus_bytes_per_s;
            return cudaSuccess;
        }
    }
    for (size_t row = 0; row < rows; row++)
        memmove(static_cast<char *>(dest) + row * dest_pitch, static_cast<const char *>(source) + row * source_pitch, width);
    return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *dest, const void *source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(dest, bytes, source, bytes, bytes, 1, kind, stream);
}
cudaError_t cudaMemsetAsync(void *dest, int value, size_t bytes, cudaStream_t) {
    if (!state().bus_bytes_per_s) memset(dest, value, bytes);
    return cudaSuccess;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    need_context(__func__);
    return new_handle(stream);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    unsafe_call("wait", "for a stream");
    return sleep_until(end_of(stream));
}
cudaError_t cudaDeviceSynchronize() {
    unsafe_call("wait", "for the device");
    return sleep_until(std::max(state().bus_free_s[0], state().bus_free_s[1]));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    LOCKED;
    log_call("event", "waited for by a stream");
    state().ends_s[stream] = std::max(end_of(stream), end_of(event));
    return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    need_context(__func__);
    return new_handle(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    LOCKED;
    state().ends_s.erase(event);
    return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    LOCKED;
    log_call("event", "recorded");
    state().ends_s[event] = std::max(now_s(), end_of(stream));
    return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }
cudaError_t cudaEventQuery(cudaEvent_t event) {
    unsafe_call("event", "queried");
    return end_of(event) <= now_s() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    unsafe_call("wait", "for an event");
    return sleep_until(end_of(event));
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    return *ms = 1000 * (end_of(end) - end_of(start)), cudaSuccess;
}

// Graph captures: one at a time, in global mode. The graph is empty.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    need_context(__func__);
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    LOCKED;
    state().captured = stream;
    state().is_capture_void = false;
    return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    LOCKED;
    state().captured = nullptr;
    return state().is_capture_void ? fail(cudaErrorStreamCaptureInvalidated) : new_handle(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    *status = stream && stream == state().captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *, const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
    if (id) *id = reinterpret_cast<uintptr_t>(stream);
    return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return *count = 1, cudaSuccess; }

// Kernels, with the calls that nvcc generates for them.

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFunction(void **, const char *function, char *, const char *name, int, void *, void *, void *, void *, int *) {
    state().kernel_names[function] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    launch = {grid, block, shared_bytes, stream};
    return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = launch.grid, *block = launch.block, *shared_bytes = launch.shared_bytes, *stream = launch.stream;
    return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, cudaSuccess; }
cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **, size_t, cudaStream_t) {
    LOCKED;
    need_context(__func__);
    const char *name = state().kernel_names[function];
    log_call("kernel", name ? name : "");
    return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t bytes, cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, bytes, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 90;
    attributes->maxThreadsPerBlock = 1024;
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
    return *blocks = 1, cudaSuccess;
}

}  // extern "C"

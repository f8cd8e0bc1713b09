// Enough of CUDA's driver and NVML for UCX's cuda_ipc transport to run on a CPU: one GPU, whose
// allocations are files in memory. As CUDA documents, a process's opens of a handle are counted,
// and every call on memory needs a context on its thread. Copies end before they return.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID = 1, NO_CONTEXT = 201, NOT_FOUND = 500, UNSUPPORTED = 801, SLOTS = 64 };
typedef union { struct { int pid, fd; size_t size; }; char opaque[64]; } Handle;
typedef struct { char *base; Handle handle; int opens; } Region;  // Our own have no opens.

static Region regions[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char primary;
static __thread int depth;  // Of this thread's stack of contexts.
size_t mapped_bytes, mappings_made;  // Of other processes' allocations. Tests read these.

static Region *find(const char *address) {
  for (Region *r = regions; r < regions + SLOTS; r++)
    if (r->base && r->base <= address && address < r->base + r->handle.size) return r;
  return NULL;
}

static Region *add(int fd, Handle handle) {
  Region *r = regions;
  while (r->base) r++;
  // Addresses ascend, so a pool lies before its mover's scratch buffer.
  char *wanted = (char *)((size_t)(r - regions + 1) << 36);
  *r = (Region){mmap(wanted, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), handle, 0};
  return r;
}

int cuMemAlloc_v2(void **address, size_t size) {
  Handle handle = {.pid = getpid(), .fd = memfd_create("gpu", 0), .size = size};
  if (ftruncate(handle.fd, size)) return INVALID;
  pthread_mutex_lock(&lock);
  *address = add(handle.fd, handle)->base;
  return pthread_mutex_unlock(&lock);
}

int cuMemGetAddressRange_v2(void **base, size_t *size, char *address) {
  Region *r = find(address);
  if (!depth || !r) return depth ? NOT_FOUND : NO_CONTEXT;
  if (base) *base = r->base;
  if (size) *size = r->handle.size;
  return OK;
}

int cuIpcGetMemHandle(Handle *handle, char *address) {
  Region *r = find(address);
  if (!depth || !r) return depth ? INVALID : NO_CONTEXT;
  *handle = r->handle;
  return OK;
}

int cuIpcOpenMemHandle_v2(void **address, Handle handle, unsigned flags) {
  if (!depth || handle.pid == getpid()) return NO_CONTEXT;
  pthread_mutex_lock(&lock);
  Region *found = NULL;
  for (Region *r = regions; r < regions + SLOTS; r++)
    if (r->opens && r->handle.pid == handle.pid && r->handle.fd == handle.fd) found = r;
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
  int fd = found ? -1 : open(path, O_RDWR);
  if (fd >= 0) found = add(fd, handle), close(fd), mapped_bytes += handle.size, mappings_made++;
  if (found) found->opens++, *address = found->base;
  pthread_mutex_unlock(&lock);
  return found ? OK : INVALID;
}

int cuIpcCloseMemHandle(char *address) {
  if (!depth) return NO_CONTEXT;
  pthread_mutex_lock(&lock);
  Region *r = find(address);
  int error = r && r->opens ? OK : INVALID;
  if (!error && !--r->opens) {
    munmap(r->base, r->handle.size);
    mapped_bytes -= r->handle.size;
    r->base = NULL;
  }
  pthread_mutex_unlock(&lock);
  return error;
}

static void describe(void *out, int attribute, Region *r) {
  switch (attribute) {
    case 1: *(void **)out = r ? &primary : NULL; break;      // CONTEXT
    case 2: *(int *)out = r ? 2 : 0; break;                  // MEMORY_TYPE
    case 7: *(uint64_t *)out = r ? r->handle.fd : 0; break;  // BUFFER_ID
    case 8: case 9: *(int *)out = 0; break;                  // IS_MANAGED, DEVICE_ORDINAL
    case 10: *(int *)out = r != NULL; break;                 // IS_LEGACY_CUDA_IPC_CAPABLE
    case 11: *(void **)out = r ? r->base : NULL; break;      // RANGE_START_ADDR
    case 12: *(size_t *)out = r ? r->handle.size : 0; break; // RANGE_SIZE
    case 14: case 17: *(uint64_t *)out = 0; break;           // ALLOWED_HANDLE_TYPES, MEMPOOL_HANDLE
  }
}

int cuPointerGetAttribute(void *out, int attribute, char *address) {
  return find(address) ? describe(out, attribute, find(address)), OK : INVALID;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **outs, char *address) {
  while (count--) describe(outs[count], attributes[count], find(address));
  return OK;
}

int cuMemcpyAsync(void *to, void *from, size_t size) { return memcpy(to, from, size), OK; }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), OK; }
int cuMemcpyBatchAsync_v2(void **to, void **from, size_t *sizes, size_t count) {
  while (count--) memcpy(to[count], from[count], sizes[count]);
  return OK;
}

int cuCtxPushCurrent_v2(void) { return depth++, OK; }
int cuCtxPopCurrent_v2(void **context) { return context && (*context = &primary), depth--, OK; }
int cuCtxGetCurrent(void **context) { return *context = depth ? &primary : NULL, OK; }
int cuCtxGetDevice(int *device) { return *device = 0, depth ? OK : NO_CONTEXT; }
int cuCtxGetFlags(unsigned *flags) { return *flags = 0, OK; }
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, context || depth ? OK : NO_CONTEXT; }
int cuDeviceGet(int *device) { return *device = 0, OK; }
int cuDeviceGetCount(int *count) { return *count = 1, OK; }
int cuDeviceGetName(char *name) { return strcpy(name, "fake"), OK; }
int cuDeviceGetUuid_v2(char *uuid) { return memset(uuid, 1, 16), OK; }
int cuDeviceTotalMem_v2(size_t *size) { return *size = (size_t)80 << 30, OK; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute == 75 ? 9 : 0, OK; }
int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *on) { return *flags = 0, *on = 1, OK; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = &primary, OK; }
int cuEventCreate(void **event) { return *event = &primary, OK; }
int cuStreamCreate(void **stream) { return *stream = &primary, OK; }
int cuStreamAddCallback(void *s, void (*f)(void *, int, void *), void *x) { return f(s, OK, x), OK; }
int cuGetErrorString(int error, const char **text) { return *text = "fake error", OK; }
int cuGetProcAddress_v2(const char *name, void **f, int version, uint64_t flags, int *status) {
  *f = dlsym(RTLD_DEFAULT, name), *status = !*f;
  return OK;
}
const char *nvmlErrorString(void) { return "fake error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, OK; }

#define GIVES(result, name) int name(void) { return result; }
GIVES(OK, cuInit) GIVES(OK, cuCtxSetFlags) GIVES(OK, cuDevicePrimaryCtxRelease_v2)
GIVES(OK, cuEventDestroy_v2) GIVES(OK, cuEventQuery) GIVES(OK, cuEventRecord)
GIVES(OK, cuMemFree_v2) GIVES(OK, cuMemHostRegister_v2) GIVES(OK, cuMemHostUnregister)
GIVES(OK, cuPointerSetAttribute) GIVES(OK, cuStreamDestroy_v2) GIVES(OK, cuStreamSynchronize)
GIVES(UNSUPPORTED, cuMemRetainAllocationHandle) GIVES(UNSUPPORTED, cuMemGetAllocationGranularity)
GIVES(OK, nvmlInit_v2) GIVES(OK, nvmlShutdown) GIVES(OK, nvmlDeviceGetHandleByIndex_v2)
GIVES(OK, nvmlDeviceGetFieldValues) GIVES(3, nvmlDeviceGetGpuFabricInfoV)
GIVES(3, nvmlDeviceGetGpuFabricInfo) GIVES(3, nvmlDeviceGetNvLinkRemotePciInfo_v2)
GIVES(3, nvmlDeviceGetPciInfo_v3)

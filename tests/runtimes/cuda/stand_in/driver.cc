// What PyTorch asks of the driver and of NVML directly.
#include <cuda.h>
#include <dlfcn.h>

#include "card.h"

namespace {

constexpr int kNvmlNotSupported = 3;
constexpr int kNvmlDriverNotLoaded = 9;

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  bool& is_open = machine.is_open[current_card];
  *context = is_open ? reinterpret_cast<CUcontext>(&is_open) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = machine.is_open[card];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* card, int number) {
  *card = number;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stand-in card has no such call";
  return CUDA_SUCCESS;
}

// Python's half of PyTorch is turned away, and then counts the cards through the runtime.
int nvmlInit() { return kNvmlDriverNotLoaded; }
int nvmlDeviceGetCount_v2() { return kNvmlDriverNotLoaded; }

// The allocator lists a card's processes when it explains a lack of memory.
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDA_VERSION;
  return 0;
}

}  // extern "C"

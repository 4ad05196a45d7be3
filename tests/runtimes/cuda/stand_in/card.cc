// The order of work on the cards, and the calls that choose and describe one.
#include "card.h"

#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

Machine& machine = *new Machine;  // never destroyed, since PyTorch calls in at exit
Counters stand_in_counters;
thread_local int current_card = 0;

namespace {

thread_local int last_error = 0;
thread_local int capture_mode = cudaStreamCaptureModeGlobal;
thread_local long launches = 0;
pid_t owner = 0;

bool conflicts(const Span& one, const Span& other) {
  return one.overlaps(other) && (one.is_written || other.is_written);
}

int launch() {
  Call call;
  ++launches;
  return cudaSuccess;
}

// A child process that is given a PYTHONPATH of its own still needs site/sitecustomize.py.
__attribute__((constructor)) void extend_python_path() {
  std::string site = getenv("STAND_IN_CUDA_SITE") ?: "", path = getenv("PYTHONPATH") ?: "";
  if (path.find(site) == std::string::npos) setenv("PYTHONPATH", (path.empty() ? site : site + ":" + path).c_str(), 1);
}

}  // namespace

Call::Call() : locked(machine.lock) {
  if (!owner) owner = getpid();
  if (owner != getpid()) report_mistake("a forked process used its parent's card");
  machine.is_open[current_card] = true;
}

int fail(int error) { return last_error = error; }

void report_mistake(const std::string& text) {
  ++stand_in_counters.mistakes;
  fprintf(stderr, "stand-in card: %s\n", text.c_str());
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

int refusal(const char* call) {
  if (stand_in_counters.has_failed) return fail(cudaErrorIllegalAddress);
  if (!machine.capturing || !machine.capture_is_global || capture_mode != cudaStreamCaptureModeGlobal) return 0;
  fprintf(stderr, "stand-in card: %s while a graph is being captured\n", call);
  machine.capture_is_broken = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

Stream* stream_of(void* handle) {
  static Stream* defaults[kCards];
  if (uintptr_t(handle) > 2) return static_cast<Stream*>(handle);  // 0, 1 and 2 all mean the default stream
  if (!defaults[current_card]) machine.streams.push_back(defaults[current_card] = new Stream{current_card});
  return defaults[current_card];
}

void enqueue(Stream* stream, std::function<void()> work) {
  ++stream->clock[stream];
  stream->queue.push_back(std::move(work));
}

void note_access(Stream* stream, Span span, const std::string& what) {
  for (const Access& earlier : machine.accesses) {
    if (conflicts(span, earlier.span) && earlier.turn > stream->clock[earlier.stream]) {
      report_mistake("a race between " + what + " and an earlier " + earlier.what + " on another stream");
    }
  }
  machine.accesses.push_back({span, stream, stream->clock[stream], what});
}

void run_until(Clock clock) {
  for (auto [stream, turn] : clock) {
    while (stream->done < turn) {
      auto work = std::move(stream->queue.front());
      stream->queue.pop_front();
      if (!stand_in_counters.has_failed) work();
      ++stream->done;
    }
  }
}

void host_waits_for(const Clock& clock) {
  run_until(clock);
  for (auto [stream, turn] : clock) machine.host[stream] = std::max(machine.host[stream], turn);
  std::erase_if(machine.accesses, [](const Access& one) { return one.turn <= machine.host[one.stream]; });
}

void host_waits_for_card(int card) {
  for (Stream* stream : machine.streams) {
    if (stream->card != card) continue;
    host_waits_for(stream->clock);
    stream->busy_until = 0;
  }
}

void start_at_once(Stream* stream, const std::vector<Span>& spans, const char* name) {
  Clock needed;
  for (const Access& earlier : machine.accesses) {
    auto is_in_the_way = [&](const Span& span) { return conflicts(span, earlier.span); };
    if (earlier.turn <= stream->clock[earlier.stream] && std::ranges::any_of(spans, is_in_the_way)) {
      needed[earlier.stream] = earlier.turn;
    }
  }
  run_until(needed);
  enqueue(stream, [] {});
  for (const Span& span : spans) note_access(stream, span, name);
}

void start_kernel(void* stream, const std::vector<Span>& spans, const char* name) {
  Call call;
  start_at_once(stream_of(stream), spans, name);
  stream_of(stream)->bytes_in_a_row = 0;
}

extern "C" {

// For kernels.py, which works out what a kernel would have.

void stand_in_start_kernel(void* stream, const Span* spans, size_t count, const char* name) {
  start_kernel(stream, {spans, spans + count}, name);
}

long stand_in_exchange_launches(long count) { return std::exchange(launches, count); }

void stand_in_sleep(void* handle, double seconds) {
  Call call;
  enqueue(stream_of(handle), [] {});
  double& until = stream_of(handle)->busy_until;
  until = std::max(until, now()) + seconds;
}

// Kernels are only counted.

int cudaLaunchKernel() { return launch(); }
int cudaLaunchKernelExC() { return launch(); }
int __cudaLaunchKernel() { return launch(); }
int __cudaPushCallConfiguration() { return cudaSuccess; }
int __cudaPopCallConfiguration() { return cudaSuccess; }
int cudaFuncSetAttribute() { return cudaSuccess; }

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 4;
  return cudaSuccess;
}

// What belongs to a thread.

int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }

int cudaGetDevice(int* card) {
  *card = current_card;
  return cudaSuccess;
}

int cudaSetDevice(int card) {
  if (card < 0 || card >= kCards) return fail(cudaErrorInvalidDevice);
  current_card = card;
  Call opens_it;
  return cudaSuccess;
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

// The cards claim to be H100s with little memory.

int cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : kCards;
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

int cudaGetDeviceProperties(cudaDeviceProp* card, int number) {
  *card = {};
  strcpy(card->name, "Stand-in");
  card->major = 9;
  card->pciBusID = number;
  card->totalGlobalMem = kCardBytes;
  card->unifiedAddressing = 1;
  card->l2CacheSize = 50 << 20;
  card->warpSize = 32;
  card->multiProcessorCount = 132;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = INT32_MAX;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = 227 << 10;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  *value = 128;  // enough of anything that a launch asks about
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = 9;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = 0;
  return cudaSuccess;
}

int cudaDeviceGetPCIBusId(char* text, int size, int card) {
  snprintf(text, size, "0000:%02x:00.0", card);
  return cudaSuccess;
}

int cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

int cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

}  // extern "C"

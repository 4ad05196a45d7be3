// Devices, streams and events, as late and as unforgiving as a real card is allowed to be.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "card.h"

Controls controls;
std::recursive_mutex &big_lock = *new std::recursive_mutex;

namespace {

struct Task {
  std::function<void()> work;
  int64_t crossing;
  bool runs_on_host = false;
};

struct Stream {
  std::deque<Task> queue;
  uint64_t queued = 0, done = 0;

  void run_until(uint64_t position) {
    while (done < position && !queue.empty()) {
      Task task = std::move(queue.front());
      queue.pop_front();
      if (task.runs_on_host || !controls.has_failed) task.work();
      add_in_flight(-task.crossing);
      ++done;
    }
  }
};

struct Event {
  Stream *stream = nullptr;
  uint64_t position = 0;
  int queries = 0;

  bool has_passed() const { return !stream || stream->done >= position; }
  void force() const {
    if (stream) stream->run_until(position);
  }
};

auto &streams = *new std::vector<Stream *>{new Stream};
auto &callbacks = *new std::deque<std::function<void()>>;
auto &has_callbacks = *new std::condition_variable_any;

thread_local int device = -1;
bool has_default_device;  // torch_npu asks CANN to put every thread that has set no device on card 0

Stream &stream_of(void *handle) { return handle ? *static_cast<Stream *>(handle) : *streams[0]; }

int health() { return controls.has_failed ? kKernelFault : kOk; }

const char *setting(const char *name, const char *otherwise) { return getenv(name) ? getenv(name) : otherwise; }

int set_device(int number) {
  Locked locked(big_lock);
  if (number < 0 || number >= kCards) return kInvalid;
  device = number;
  controls.opened_cards |= 1 << number;
  return kOk;
}

int create_stream(void **stream) {
  Locked locked(big_lock);
  if (current_card() < 0) return kNoContext;
  *stream = streams.emplace_back(new Stream);
  return kOk;
}

int synchronize_stream(void *stream) {
  Locked locked(big_lock);
  if (current_card() < 0) return kNoContext;
  ++controls.stream_waits;
  return drain(stream);
}

int synchronize_device() {
  Locked locked(big_lock);
  for (Stream *stream : streams) drain(stream);
  return health();
}

int create_event(Event **event) {
  *event = new Event;
  return kOk;
}

}  // namespace

int current_card() {
  Locked locked(big_lock);
  if (device >= 0) return device;
  ++controls.calls_without_device;
  if (!has_default_device) return -1;
  controls.opened_cards |= 1;
  return 0;
}

void add_in_flight(int64_t bytes) {
  Locked locked(big_lock);
  controls.bytes_in_flight += bytes;
  controls.peak_bytes_in_flight = std::max(controls.peak_bytes_in_flight, controls.bytes_in_flight);
}

int enqueue(void *handle, std::function<void()> work, int64_t crossing) {
  Locked locked(big_lock);
  stream_of(handle).queue.push_back({std::move(work), crossing});
  ++stream_of(handle).queued;
  add_in_flight(crossing);
  return kOk;
}

int drain(void *stream) {
  Locked locked(big_lock);
  stream_of(stream).run_until(stream_of(stream).queued);
  return health();
}

// MindSpore's plugin registers its error texts here as it loads.
namespace ge {
struct StatusFactory {
  std::map<uint32_t, std::string> descriptions;
  static StatusFactory *Instance();
};
StatusFactory *StatusFactory::Instance() {
  static StatusFactory *only = new StatusFactory;
  return only;
}
}  // namespace ge

extern "C" {

// What the card claims to be

const char *aclrtGetSocName() { return setting("STAND_IN_SOC", "Ascend910B1"); }
const char *aclGetRecentErrMsg() { return "the stand-in card refused"; }

int aclsysGetCANNVersion(int package, char *version) {
  constexpr int kDriver = 7;
  strcpy(version, package == kDriver ? setting("STAND_IN_DRIVER", "25.5.0") : "8.5.0");
  return kOk;
}

int aclsysGetVersionStr(const char *package, char *version) {
  return aclsysGetCANNVersion(strcmp(package, "driver") ? 0 : 7, version);
}

int aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char *value, size_t) { return strcpy(value, "disable"), kOk; }
int aclmdlRICaptureGetInfo(void *, int *is_capturing, void **) { return *is_capturing = 0, kOk; }

// Devices. A context is its card's number plus one.

int aclInit(const char *config) { return has_default_device = config && strstr(config, "acl_default"), kOk; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = kCards, kOk; }
int aclrtSetDevice(int32_t number) { return set_device(number); }
int aclrtSetCurrentContext(intptr_t context) { return set_device(context - 1); }
int aclrtCreateContext(intptr_t *context, int32_t number) { return *context = number + 1, set_device(number); }
int aclrtGetCurrentContext(intptr_t *context) { return device < 0 ? kNoContext : (*context = device + 1, kOk); }

int aclrtGetDevice(int32_t *number) {
  if (device < 0 && !has_default_device) return kNoContext;
  return *number = std::max(device, 0), kOk;
}

int aclrtGetPrimaryCtxState(int32_t number, uint32_t *, int32_t *is_open) {
  return *is_open = controls.opened_cards >> number & 1, kOk;
}

// Streams

int aclrtCreateStream(void **stream) { return create_stream(stream); }
int aclrtCreateStreamWithConfig(void **stream, uint32_t, uint32_t) { return create_stream(stream); }
int aclrtSynchronizeStream(void *stream) { return synchronize_stream(stream); }
int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t) { return synchronize_stream(stream); }
int aclrtSynchronizeDevice() { return synchronize_device(); }
int aclrtSynchronizeDeviceWithTimeout(int32_t) { return synchronize_device(); }

int aclrtStreamQuery(void *stream, int *is_unfinished) {
  Locked locked(big_lock);
  return *is_unfinished = !stream_of(stream).queue.empty(), kOk;
}

int aclrtLaunchCallback(void (*callback)(void *), void *argument, int, void *stream) {
  Locked locked(big_lock);
  enqueue(stream, [=] {
    callbacks.push_back([=] { callback(argument); });
    has_callbacks.notify_one();
  });
  stream_of(stream).queue.back().runs_on_host = true;
  return kOk;
}

int aclrtProcessReport(int32_t) {
  std::unique_lock locked(big_lock);
  auto any = [] { return !callbacks.empty(); };
  if (!has_callbacks.wait_for(locked, std::chrono::milliseconds(50), any)) return kReportTimeout;
  auto callback = std::move(callbacks.front());
  callbacks.pop_front();
  locked.unlock();
  callback();
  return kOk;
}

// Events

int aclrtCreateEventWithFlag(Event **event, uint32_t) { return create_event(event); }
int aclrtCreateEventExWithFlag(Event **event, uint32_t) { return create_event(event); }
int aclrtQueryEventWaitStatus(Event *, int *is_awaited) { return *is_awaited = 0, kOk; }

int aclrtRecordEvent(Event *event, void *stream) {
  Locked locked(big_lock);
  *event = Event{&stream_of(stream), stream_of(stream).queued};
  return kOk;
}

int aclrtStreamWaitEvent(void *stream, Event *event) {
  Locked locked(big_lock);
  return enqueue(stream, [as_recorded = *event] { as_recorded.force(); });
}

int aclrtSynchronizeEvent(Event *event) {
  Locked locked(big_lock);
  current_card();
  event->force();
  return health();
}

// Only a caller that keeps asking sees the event pass.
int aclrtQueryEventStatus(Event *event, int *has_passed) {
  Locked locked(big_lock);
  current_card();
  if (!controls.is_busy && ++event->queries > 2) event->force();
  *has_passed = event->has_passed();
  return health();
}

}  // extern "C"

// Streams, events, and the capture of graphs.
#include <algorithm>

#include "card.h"

namespace {

struct Event {
  Clock clock;
  double ready_at = 0;
};

}  // namespace

extern "C" {

int cudaDeviceSynchronize() {
  Call call;
  if (int error = refusal(__func__)) return error;
  host_waits_for_card(current_card);
  return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

int cudaStreamCreateWithPriority(Stream** stream, unsigned, int priority) {
  Call call;
  machine.streams.push_back(*stream = new Stream{current_card, priority});
  return cudaSuccess;
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }

int cudaStreamGetPriority(void* stream, int* priority) {
  Call call;
  *priority = stream_of(stream)->priority;
  return cudaSuccess;
}

int cudaStreamSynchronize(void* stream) {
  Call call;
  if (int error = refusal(__func__)) return error;
  host_waits_for(stream_of(stream)->clock);
  stream_of(stream)->busy_until = 0;
  return cudaSuccess;
}

int cudaStreamQuery(void* stream) {
  Call call;
  if (int error = refusal(__func__)) return error;
  return now() < stream_of(stream)->busy_until ? cudaErrorNotReady : cudaStreamSynchronize(stream);
}

int cudaStreamWaitEvent(void* handle, Event* event, unsigned) {
  Call call;
  Stream* stream = stream_of(handle);
  enqueue(stream, [clock = event->clock] { run_until(clock); });
  for (auto [other, turn] : event->clock) stream->clock[other] = std::max(stream->clock[other], turn);
  stream->busy_until = std::max(stream->busy_until, event->ready_at);
  return cudaSuccess;
}

int cudaEventCreateWithFlags(Event** event, unsigned) {
  Call call;
  *event = new Event;
  return cudaSuccess;
}

int cudaEventDestroy(Event* event) {
  Call call;
  delete event;
  return cudaSuccess;
}

int cudaEventRecord(Event* event, void* stream) {
  Call call;
  *event = {stream_of(stream)->clock, stream_of(stream)->busy_until};
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }

int cudaEventSynchronize(Event* event) {
  Call call;
  if (int error = refusal(__func__)) return error;
  host_waits_for(event->clock);
  event->ready_at = 0;
  return cudaSuccess;
}

int cudaEventQuery(Event* event) {
  Call call;
  if (int error = refusal(__func__)) return error;
  bool was_awaited = std::ranges::all_of(event->clock, [](auto one) { return one.second <= machine.host[one.first]; });
  return now() < event->ready_at && !was_awaited ? cudaErrorNotReady : cudaEventSynchronize(event);
}

int cudaEventElapsedTime(float* milliseconds, Event*, Event*) {
  *milliseconds = 0;
  return cudaSuccess;
}

// A capture forbids the calls that a real one does. It records nothing, so there is no replay.

int cudaStreamBeginCapture(void* stream, int mode) {
  Call call;
  machine.capturing = stream_of(stream);
  machine.capture_is_global = mode == cudaStreamCaptureModeGlobal;
  machine.capture_is_broken = false;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void* stream, int* status) {
  Call call;
  *status = machine.capture_is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (machine.capturing != stream_of(stream)) *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph) {
  if (id) *id = 1;
  if (graph) *graph = &machine;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamEndCapture(void*, void** graph) {
  Call call;
  machine.capturing = nullptr;
  *graph = &machine;
  return machine.capture_is_broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

int cudaGraphGetNodes(void*, void*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

int cudaGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  *executable = graph;
  return cudaSuccess;
}

int cudaGraphDestroy() { return cudaSuccess; }
int cudaGraphExecDestroy() { return cudaSuccess; }

}  // extern "C"

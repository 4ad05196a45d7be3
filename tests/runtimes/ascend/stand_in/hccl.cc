// HCCL between real processes. Each message is a file in the folder that STAND_IN_MAIL names.
//
// A call sends and receives at once, after the work that its stream holds, so that no rank waits for another's late
// stream. What it has received reaches the card's memory only when that stream is forced.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "card.h"

namespace {

using Bytes = std::string;
constexpr int kNotSupported = 5;
constexpr auto kPatience = std::chrono::minutes(5);
enum Dtype { kInt32 = 2, kFloat32 = 4, kInt64 = 5 };
enum Reduction { kSum, kProduct, kMax, kMin };

size_t bytes_of(uint64_t count, int dtype) {
  static const size_t widths[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
  return count * widths[dtype];
}

[[noreturn]] void give_up(const std::string &reason) {
  std::cerr << "stand-in HCCL: " << reason << std::endl;
  _exit(70);
}

struct Communicator {
  std::string name;
  uint32_t size, rank;
  std::map<uint32_t, int> sent, received;

  std::string path(uint32_t from, uint32_t to, int number) const {
    std::ostringstream text;
    text << getenv("STAND_IN_MAIL") << '/' << name << '-' << from << '-' << to << '-' << number;
    return text.str();
  }

  void send(uint32_t to, const void *data, size_t bytes) {
    std::string file = path(rank, to, sent[to]++), draft = file + ".draft";
    std::ofstream(draft, std::ios::binary).write(reachable(data), bytes);
    rename(draft.c_str(), file.c_str());
  }

  Bytes receive(uint32_t from, size_t bytes) {
    std::string file = path(from, rank, received[from]++);
    auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (; access(file.c_str(), F_OK); usleep(2000))
      if (std::chrono::steady_clock::now() > deadline) give_up(file + " never came");
    std::ostringstream message;
    message << std::ifstream(file, std::ios::binary).rdbuf();
    unlink(file.c_str());
    if (message.str().size() != bytes) give_up("the ranks disagree about the size of " + file);
    return message.str();
  }

  // Sends each rank the part that starts `rank * step` bytes in, and returns what each has sent.
  std::vector<Bytes> exchange(const void *data, size_t bytes, size_t step = 0) {
    for (uint32_t peer = 0; peer < size; ++peer) send(peer, static_cast<const char *>(data) + peer * step, bytes);
    std::vector<Bytes> parts;
    for (uint32_t peer = 0; peer < size; ++peer) parts.push_back(receive(peer, bytes));
    return parts;
  }
};

int deliver(void *target, Bytes data, void *stream) {
  return enqueue(stream, [=] { memcpy(reachable(target), data.data(), data.size()); });
}

template <class Number>
void combine(Bytes &total, const Bytes &part, int reduction) {
  auto *totals = reinterpret_cast<Number *>(total.data());
  auto *values = reinterpret_cast<const Number *>(part.data());
  for (size_t n = 0; n < total.size() / sizeof(Number); ++n) {
    switch (reduction) {
      case kSum: totals[n] += values[n]; break;
      case kProduct: totals[n] *= values[n]; break;
      case kMax: totals[n] = std::max(totals[n], values[n]); break;
      case kMin: totals[n] = std::min(totals[n], values[n]); break;
    }
  }
}

int reduce(void *source, void *target, size_t bytes, size_t step, int dtype, int reduction, Communicator *ranks,
           void *stream) {
  auto add = dtype == kInt32 ? combine<int32_t> : dtype == kInt64 ? combine<int64_t> : combine<float>;
  if (dtype != kInt32 && dtype != kInt64 && dtype != kFloat32) return kNotSupported;
  if (int error = drain(stream)) return error;
  std::vector<Bytes> parts = ranks->exchange(source, bytes, step);
  for (size_t n = 1; n < parts.size(); ++n) add(parts[0], parts[n], reduction);
  return deliver(target, parts[0], stream);
}

struct SendOrReceive {
  int receives;
  void *data;
  uint64_t count;
  int dtype;
  uint32_t peer;
};

}  // namespace

extern "C" {

int HcclGetRootInfo(char *name) {
  snprintf(name, 64, "%d.%ld", getpid(), std::chrono::steady_clock::now().time_since_epoch().count());
  return kOk;
}

// Like the real call, this returns only once every member has made it.
int HcclCommInitRootInfo(uint32_t size, const char *name, uint32_t rank, Communicator **ranks) {
  if (current_card() < 0) return kNoContext;
  *ranks = new Communicator{name, size, rank};
  (*ranks)->exchange(&size, sizeof size);
  Locked locked(big_lock);
  ++controls.communicators;
  return kOk;
}

int HcclCommInitRootInfoConfig(uint32_t size, const char *name, uint32_t rank, void *, Communicator **ranks) {
  return HcclCommInitRootInfo(size, name, rank, ranks);
}

int HcclCommDestroy(Communicator *) {
  Locked locked(big_lock);
  --controls.communicators;
  return kOk;
}

int HcclGetCommAsyncError(Communicator *, int *error) { return *error = kOk, kOk; }
int HcclGetCommName(Communicator *ranks, char *name) { return strcpy(name, ranks->name.c_str()), kOk; }
int HcclGetRankId(Communicator *ranks, uint32_t *rank) { return *rank = ranks->rank, kOk; }
int HcclGetRankSize(Communicator *ranks, uint32_t *size) { return *size = ranks->size, kOk; }
const char *HcclGetErrorString(int) { return "the stand-in's HCCL refused"; }

int HcclSend(void *data, uint64_t count, int dtype, uint32_t to, Communicator *ranks, void *stream) {
  if (int error = drain(stream)) return error;
  ranks->send(to, data, bytes_of(count, dtype));
  return kOk;
}

int HcclRecv(void *data, uint64_t count, int dtype, uint32_t from, Communicator *ranks, void *stream) {
  return deliver(data, ranks->receive(from, bytes_of(count, dtype)), stream);
}

int HcclBatchSendRecv(SendOrReceive *items, uint32_t count, Communicator *ranks, void *stream) {
  for (int receives : {0, 1}) {
    for (SendOrReceive *one = items; one < items + count; ++one) {
      if (one->receives != receives) continue;
      auto pass = receives ? HcclRecv : HcclSend;
      if (int error = pass(one->data, one->count, one->dtype, one->peer, ranks, stream)) return error;
    }
  }
  return kOk;
}

int HcclBroadcast(void *data, uint64_t count, int dtype, uint32_t root, Communicator *ranks, void *stream) {
  if (root >= ranks->size) return kInvalid;
  if (ranks->rank != root) return HcclRecv(data, count, dtype, root, ranks, stream);
  for (uint32_t peer = 0; peer < ranks->size; ++peer)
    if (int error = peer == root ? kOk : HcclSend(data, count, dtype, peer, ranks, stream)) return error;
  return kOk;
}

int HcclAllGather(void *source, char *target, uint64_t count, int dtype, Communicator *ranks, void *stream) {
  if (int error = drain(stream)) return error;
  Bytes all;
  for (const Bytes &part : ranks->exchange(source, bytes_of(count, dtype))) all += part;
  return deliver(target, all, stream);
}

int HcclAllReduce(void *source, void *target, uint64_t count, int dtype, int reduction, Communicator *ranks,
                  void *stream) {
  return reduce(source, target, bytes_of(count, dtype), 0, dtype, reduction, ranks, stream);
}

int HcclReduceScatter(void *source, void *target, uint64_t count, int dtype, int reduction, Communicator *ranks,
                      void *stream) {
  return reduce(source, target, bytes_of(count, dtype), bytes_of(count, dtype), dtype, reduction, ranks, stream);
}

int HcclBarrier(Communicator *ranks, void *stream) {
  if (int error = drain(stream)) return error;
  ranks->exchange(&ranks->size, sizeof ranks->size);
  return kOk;
}

// MindSpore will not start without these, and they must not claim to have done anything.
int HcclReduce() { return kNotSupported; }
int HcclScatter() { return kNotSupported; }
int HcclAlltoAll() { return kNotSupported; }
int HcclAlltoAllV() { return kNotSupported; }
int HcclCommInitClusterInfo() { return kNotSupported; }

}  // extern "C"

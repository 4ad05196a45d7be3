// NCCL, under PyTorch's real ProcessGroupNCCL. Each message is a file, and a call ends before it returns.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "card.h"

namespace {

// From nccl.h.
enum Result { kSuccess = 0, kInvalidArgument = 4 };
enum Type { kUint8 = 1, kInt32 = 2, kInt64 = 4, kFloat32 = 7 };
enum Operation { kSum = 0, kMax = 2, kMin = 3, kAverage = 4 };
constexpr size_t kTypeBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int kNoColor = -1;
constexpr double kPatienceSeconds = 300;

struct UniqueId {
  char prefix[128];  // of the messages' names
};

struct Communicator {
  std::string prefix;
  int rank;
  int size;
  int card = current_card;
  int splits = 0;
  std::map<int, int> sent, received;  // counts, by peer

  std::filesystem::path message(int from, int to, int number) const {
    std::string name = prefix + "_" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    return std::filesystem::path(getenv("STAND_IN_CUDA_MAIL")) / name;
  }

  void send(int peer, const void* data, size_t bytes) {
    std::string name = message(rank, peer, sent[peer]++);
    std::ofstream(name + ".part").write(on_host(data), bytes);
    std::filesystem::rename(name + ".part", name);
  }

  void receive(int peer, void* data, size_t bytes) {
    auto name = message(peer, rank, received[peer]++);
    for (double start = now(); !exists(name); usleep(1000)) {
      if (now() > start + kPatienceSeconds) give_up("it sent nothing", peer);
    }
    if (file_size(name) != bytes) give_up("its message has another size", peer);
    std::ifstream(name).read(on_host(data), bytes);
    remove(name);
  }

  void give_up(const char* reason, int peer) const {
    fprintf(stderr, "stand-in card: rank %d cannot receive from rank %d: %s\n", rank, peer, reason);
    _exit(1);
  }

  void start(void* stream, const std::vector<Span>& spans) const {
    Call call;
    for (const Span& span : spans) {
      if (span.size && card_of(span.start) != card) report_mistake("a collective on another card's memory");
    }
    start_kernel(stream, spans, "collective");
  }
};

// Within a group, receives wait until all sends have gone.
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> receives;

template <typename T>
void combine(char* into, const char* other, size_t count, int operation, int divisor) {
  for (size_t index = 0; index < count; ++index) {
    T& own = reinterpret_cast<T*>(into)[index];
    T theirs = reinterpret_cast<const T*>(other)[index];
    if (operation == kMax) own = std::max(own, theirs);
    else if (operation == kMin) own = std::min(own, theirs);
    else own = T(own + theirs) / divisor;
  }
}

// Rank r gets the reduction of every rank's `count` elements from r * step on.
int reduce(const char* in, char* out, size_t count, size_t step, int type, int operation, Communicator* ranks,
           void* stream) {
  static const std::map<int, decltype(&combine<float>)> combiners = {
      {kUint8, combine<uint8_t>}, {kInt32, combine<int32_t>}, {kInt64, combine<int64_t>}, {kFloat32, combine<float>}};
  if (!combiners.contains(type)) return kInvalidArgument;
  size_t bytes = count * kTypeBytes[type];
  ranks->start(stream, {{in, step ? bytes * ranks->size : bytes, false}, {out, bytes, true}});
  for (int peer = 0; peer < ranks->size; ++peer) ranks->send(peer, in + peer * step * kTypeBytes[type], bytes);
  ranks->receive(0, out, bytes);
  std::vector<char> other(bytes);
  for (int peer = 1; peer < ranks->size; ++peer) {
    ranks->receive(peer, other.data(), bytes);
    int divisor = operation == kAverage && peer == ranks->size - 1 ? ranks->size : 1;
    combiners.at(type)(on_host(out), other.data(), count, operation, divisor);
  }
  return kSuccess;
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  static int made = 0;
  snprintf(id->prefix, sizeof id->prefix, "%d.%d", getpid(), ++made);
  return kSuccess;
}

int ncclCommInitRank(Communicator** ranks, int size, UniqueId id, int rank) {
  Call call;
  *ranks = new Communicator{id.prefix, rank, size};
  return kSuccess;
}

int ncclCommInitRankConfig(Communicator** ranks, int size, UniqueId id, int rank) {
  return ncclCommInitRank(ranks, size, id, rank);
}

int ncclCommSplit(Communicator* parent, int color, int key, Communicator** part) {
  std::array own{color, key, parent->rank};
  for (int peer = 0; peer < parent->size; ++peer) parent->send(peer, &own, sizeof own);
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent->size; ++peer) {
    decltype(own) theirs;
    parent->receive(peer, &theirs, sizeof theirs);
    size += theirs[0] == color;
    rank += theirs[0] == color && theirs < own;
  }
  std::string prefix = parent->prefix + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
  *part = color == kNoColor ? nullptr : new Communicator{prefix, rank, size};
  return kSuccess;
}

int ncclCommCount(Communicator* ranks, int* size) {
  *size = ranks->size;
  return kSuccess;
}

int ncclCommUserRank(Communicator* ranks, int* rank) {
  *rank = ranks->rank;
  return kSuccess;
}

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = kSuccess; }
int ncclCommFinalize() { return kSuccess; }
int ncclCommDestroy() { return kSuccess; }
int ncclCommAbort() { return kSuccess; }

int ncclGroupStart() {
  ++group_depth;
  return kSuccess;
}

int ncclGroupEnd() {
  if (--group_depth) return kSuccess;
  for (auto& receive : std::exchange(receives, {})) receive();
  return kSuccess;
}

int ncclSend(const char* in, size_t count, int type, int peer, Communicator* ranks, void* stream) {
  ranks->start(stream, {{in, count * kTypeBytes[type], false}});
  ranks->send(peer, in, count * kTypeBytes[type]);
  return kSuccess;
}

int ncclRecv(char* out, size_t count, int type, int peer, Communicator* ranks, void* stream) {
  ncclGroupStart();
  receives.push_back([=] {
    ranks->start(stream, {{out, count * kTypeBytes[type], true}});
    ranks->receive(peer, out, count * kTypeBytes[type]);
  });
  return ncclGroupEnd();
}

int ncclAllReduce(const char* in, char* out, size_t count, int type, int operation, Communicator* ranks, void* stream) {
  return reduce(in, out, count, 0, type, operation, ranks, stream);
}

int ncclReduceScatter(const char* in, char* out, size_t count, int type, int operation, Communicator* ranks,
                      void* stream) {
  return reduce(in, out, count, count, type, operation, ranks, stream);
}

int ncclAllGather(const char* in, char* out, size_t count, int type, Communicator* ranks, void* stream) {
  size_t bytes = count * kTypeBytes[type];
  for (int peer = 0; peer < ranks->size; ++peer) ncclSend(in, count, type, peer, ranks, stream);
  for (int peer = 0; peer < ranks->size; ++peer) ncclRecv(out + peer * bytes, count, type, peer, ranks, stream);
  return kSuccess;
}

int ncclBcast(char* data, size_t count, int type, int root, Communicator* ranks, void* stream) {
  for (int peer = 0; ranks->rank == root && peer < ranks->size; ++peer) ncclSend(data, count, type, peer, ranks, stream);
  return ncclRecv(data, count, type, root, ranks, stream);
}

}  // extern "C"

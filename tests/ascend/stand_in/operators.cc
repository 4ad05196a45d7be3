// The two operators that saving needs: a copy with any strides, and a sum of int32 along one axis of a matrix.
// MindSpore raises for any other, so no test can pass on an operator that did nothing.
#include <algorithm>
#include <cstring>
#include <vector>

#include "card.h"

namespace {

using Numbers = std::vector<int64_t>;
constexpr int kOk = 0, kUnsupported = 161002, kInt32 = 3;

int64_t element_bytes(int dtype) {
  switch (dtype) {
    case 9: case 10: case 11: case 16: return 8;  // int64, uint64, float64, complex64
    case 0: case 3: case 8: return 4;             // float32, int32, uint32
    case 1: case 6: case 7: case 27: return 2;    // float16, int16, uint16, bfloat16
    default: return 1;
  }
}

struct Tensor {
  Numbers shape, strides;
  int dtype;
  char *data;

  int64_t size() const {
    int64_t count = 1;
    for (int64_t length : shape) count *= length;
    return count;
  }

  char *element(int64_t index) const {
    int64_t offset = 0;
    for (size_t dim = shape.size(); dim--; index /= shape[dim]) offset += index % shape[dim] * strides[dim];
    return data + offset * element_bytes(dtype);
  }
};

using Kernel = std::function<void()>;

int prepare(Kernel kernel, uint64_t *workspace_bytes, Kernel **executor) {
  *workspace_bytes = 0;
  *executor = new Kernel(std::move(kernel));
  return kOk;
}

int launch(Kernel *executor, void *stream) {
  enqueue(stream, *executor);
  return kOk;
}

void copy(const Tensor &target, const Tensor &source) {
  for (int64_t index = 0, size = target.size(); index < size; ++index)
    memcpy(target.element(index), source.element(index), element_bytes(target.dtype));
}

void sum(const Tensor &matrix, int axis, const Tensor &sums) {
  auto *values = reinterpret_cast<int32_t *>(matrix.data);
  for (int64_t kept = 0; kept < matrix.shape[1 - axis]; ++kept) {
    int64_t total = 0;
    for (int64_t summed = 0; summed < matrix.shape[axis]; ++summed)
      total += values[kept * matrix.strides[1 - axis] + summed * matrix.strides[axis]];
    if (controls.sums_saturate) total = std::clamp<int64_t>(total, INT32_MIN, INT32_MAX);
    *reinterpret_cast<int32_t *>(sums.element(kept)) = static_cast<int32_t>(total);
  }
}

}  // namespace

extern "C" {

void *aclCreateTensor(const int64_t *shape, uint64_t dims, int dtype, const int64_t *strides, int64_t offset, int,
                      const int64_t *, uint64_t, void *storage) {
  char *data = reachable(storage) + offset * element_bytes(dtype);
  return new Tensor{{shape, shape + dims}, {strides, strides + dims}, dtype, data};
}

void *aclCreateIntArray(const int64_t *values, uint64_t count) { return new Numbers(values, values + count); }
int aclDestroyTensor(void *tensor) { return delete static_cast<Tensor *>(tensor), kOk; }
int aclDestroyIntArray(void *numbers) { return delete static_cast<Numbers *>(numbers), kOk; }

int aclnnInplaceCopyGetWorkspaceSize(void *to, void *from, uint64_t *workspace_bytes, Kernel **executor) {
  Tensor target = *static_cast<Tensor *>(to), source = *static_cast<Tensor *>(from);
  if (target.dtype != source.dtype || target.size() != source.size()) return kUnsupported;
  return prepare([=] { copy(target, source); }, workspace_bytes, executor);
}

int aclnnReduceSumGetWorkspaceSize(void *in, void *along, bool, int dtype, void *out, uint64_t *workspace_bytes,
                                   Kernel **executor) {
  Tensor matrix = *static_cast<Tensor *>(in), sums = *static_cast<Tensor *>(out);
  Numbers axes = *static_cast<Numbers *>(along);
  if (matrix.dtype != kInt32 || dtype != kInt32 || matrix.shape.size() != 2 || axes.size() != 1) return kUnsupported;
  return prepare([=] { sum(matrix, axes[0], sums); }, workspace_bytes, executor);
}

int aclnnInplaceCopy(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }
int aclnnReduceSum(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }

}  // extern "C"

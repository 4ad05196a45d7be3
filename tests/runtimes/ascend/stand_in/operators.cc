// The operators that saving needs: zeros, copies with any strides, a sum of int32 along one axis of a matrix, and casts
// to and from two private formats. Both frameworks raise for any other, so no test passes on one that did nothing.
#include <algorithm>
#include <cstring>
#include <vector>

#include "card.h"

namespace {

using Numbers = std::vector<int64_t>;
constexpr int kInt32 = 3, kNc1hwc0 = 3, kFractalNz = 29;

int64_t element_bytes(int dtype) {
  switch (dtype) {
    case 17: return 16;                           // complex128
    case 9: case 10: case 11: case 16: return 8;  // int64, uint64, float64, complex64
    case 0: case 3: case 8: return 4;             // float32, int32, uint32
    case 1: case 6: case 7: case 27: return 2;    // float16, int16, uint16, bfloat16
    default: return 1;
  }
}

struct Tensor {
  Numbers shape, strides;
  int dtype, format;
  char *data;

  int64_t size() const {
    int64_t count = 1;
    for (int64_t length : shape) count *= length;
    return count;
  }

  bool is_contiguous() const {
    int64_t step = 1;
    for (size_t dim = shape.size(); dim--; step *= shape[dim])
      if (shape[dim] != 1 && strides[dim] != step) return false;
    return true;
  }

  char *element(int64_t index) const {
    int64_t offset = 0;
    for (size_t dim = shape.size(); dim--; index /= shape[dim]) offset += index % shape[dim] * strides[dim];
    return data + offset * element_bytes(dtype);
  }
};

using Tensors = std::vector<Tensor>;
using Kernel = std::function<void()>;

// What the older operators take in place of a tensor.
struct Description {
  int dtype, format;
  Numbers shape, stored_shape;
};

int prepare(Kernel kernel, uint64_t *workspace_bytes, Kernel **executor) {
  *workspace_bytes = 0;
  *executor = new Kernel(std::move(kernel));
  return kOk;
}

int launch(Kernel *executor, void *stream) {
  Locked locked(big_lock);
  if (controls.failing_launches) return --controls.failing_launches, kOutOfMemory;
  return current_card() < 0 ? kNoContext : enqueue(stream, *executor);
}

// What CANN would make of a private format here is not known, so that is refused.
bool can_copy(const Tensor &target, const Tensor &source) {
  bool are_plain = target.format != kFractalNz && source.format != kFractalNz;
  return are_plain && target.dtype == source.dtype && target.size() == source.size();
}

void copy(const Tensor &target, const Tensor &source) {
  int64_t size = target.size(), width = element_bytes(target.dtype);
  controls.bytes_within_card += size * width;
  if (target.is_contiguous() && source.is_contiguous()) {
    memmove(target.data, source.data, size * width);
    return;
  }
  for (int64_t index = 0; index < size; ++index) memcpy(target.element(index), source.element(index), width);
}

void concatenate(const Tensors &parts, int64_t dim, Tensor slot) {
  for (const Tensor &part : parts) {
    if (!part.size()) continue;
    slot.shape = part.shape;
    copy(slot, part);
    slot.data += part.shape[dim] * slot.strides[dim] * element_bytes(slot.dtype);
  }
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

// Where a private format keeps the element that is `index` in row-major order.
int64_t place_in(const Description &tensor, int64_t index) {
  const Numbers &shape = tensor.shape, &stored = tensor.stored_shape;
  int64_t strip = stored.back();
  if (tensor.format == kFractalNz) {  // narrow strips of columns, each padded to whole blocks of rows
    int64_t row = index / shape[1], column = index % shape[1];
    return (column / strip * stored[1] * stored[2] + row) * strip + column % strip;
  }
  // NC1HWC0: strips of channels, whose values for one pixel lie together
  int64_t pixels = shape[2] * shape[3], pixel = index % pixels;
  int64_t channel = index / pixels % shape[1], image = index / pixels / shape[1];
  return ((image * stored[1] + channel / strip) * pixels + pixel) * strip + channel % strip;
}

bool is_private(const Description &tensor) {
  return tensor.shape.size() == (tensor.format == kFractalNz ? 2 : 4) &&
         (tensor.format == kFractalNz || tensor.format == kNc1hwc0);
}

void cast(const Description &tensor, char *plain, char *packed, bool packs) {
  int64_t width = element_bytes(tensor.dtype);
  for (int64_t index = 0, size = Tensor{tensor.shape}.size(); index < size; ++index) {
    char *here = plain + index * width, *there = packed + place_in(tensor, index) * width;
    memcpy(packs ? there : here, packs ? here : there, width);
  }
}

}  // namespace

extern "C" {

void *aclCreateTensor(const int64_t *shape, uint64_t dims, int dtype, const int64_t *strides, int64_t offset,
                      int format, const int64_t *, uint64_t, void *storage) {
  char *data = reachable(storage) + offset * element_bytes(dtype);
  return new Tensor{{shape, shape + dims}, {strides, strides + dims}, dtype, format, data};
}

void *aclCreateTensorList(Tensor **members, uint64_t count) {
  auto *tensors = new Tensors;
  for (uint64_t n = 0; n < count; ++n) tensors->push_back(*members[n]);
  return tensors;
}

void *aclCreateIntArray(const int64_t *values, uint64_t count) { return new Numbers(values, values + count); }
int aclDestroyTensor(Tensor *tensor) { return delete tensor, kOk; }
int aclDestroyTensorList(Tensors *tensors) { return delete tensors, kOk; }
int aclDestroyIntArray(Numbers *numbers) { return delete numbers, kOk; }

int aclnnInplaceCopyGetWorkspaceSize(Tensor *target, Tensor *source, uint64_t *workspace_bytes, Kernel **executor) {
  if (!can_copy(*target, *source)) return kUnsupported;
  return prepare(std::bind(copy, *target, *source), workspace_bytes, executor);
}

int aclnnForeachCopyGetWorkspaceSize(Tensors *from, Tensors *to, uint64_t *workspace_bytes, Kernel **executor) {
  if (!std::equal(to->begin(), to->end(), from->begin(), from->end(), can_copy)) return kUnsupported;
  auto copy_each = [targets = *to, sources = *from] {
    for (size_t n = 0; n < targets.size(); ++n) copy(targets[n], sources[n]);
  };
  return prepare(copy_each, workspace_bytes, executor);
}

int aclnnCatGetWorkspaceSize(Tensors *parts, int64_t dim, Tensor *whole, uint64_t *workspace_bytes, Kernel **executor) {
  for (const Tensor &part : *parts)
    if (part.dtype != whole->dtype || part.format == kFractalNz) return kUnsupported;
  return prepare(std::bind(concatenate, *parts, dim, *whole), workspace_bytes, executor);
}

int aclnnReduceSumGetWorkspaceSize(Tensor *matrix, Numbers *axes, bool, int dtype, Tensor *sums,
                                   uint64_t *workspace_bytes, Kernel **executor) {
  bool is_plain_matrix = matrix->shape.size() == 2 && matrix->format != kFractalNz;
  if (!is_plain_matrix || matrix->dtype != kInt32 || dtype != kInt32 || axes->size() != 1) return kUnsupported;
  return prepare(std::bind(sum, *matrix, axes->front(), *sums), workspace_bytes, executor);
}

int aclnnInplaceZeroGetWorkspaceSize(Tensor *target, uint64_t *workspace_bytes, Kernel **executor) {
  if (!target->is_contiguous() || target->format == kFractalNz) return kUnsupported;
  auto clear = [data = target->data, bytes = target->size() * element_bytes(target->dtype)] { memset(data, 0, bytes); };
  return prepare(clear, workspace_bytes, executor);
}

int aclnnInplaceZero(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }
int aclnnInplaceCopy(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }
int aclnnForeachCopy(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }
int aclnnCat(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }
int aclnnReduceSum(void *, uint64_t, Kernel *executor, void *stream) { return launch(executor, stream); }

// Of the older operators there is only Identity, with which torch_npu changes a tensor's format.

void *aclCreateTensorDesc(int dtype, int dims, const int64_t *shape, int format) {
  return new Description{dtype, format, {shape, shape + dims}, {shape, shape + dims}};
}

int aclSetTensorFormat(Description *tensor, int format) { return tensor->format = format, kOk; }

int aclSetTensorShape(Description *tensor, int dims, const int64_t *shape) {
  tensor->stored_shape.assign(shape, shape + dims);
  return kOk;
}

void *aclCreateDataBuffer(void *data, size_t) { return data; }
void *aclopCreateAttr() { return &controls; }  // anything but null
void *aclrtAllocatorCreateDesc() { return &controls; }

int aclopCompileAndExecute(const char *name, int, Description **inputs, void **sources, int, Description **outputs,
                           void **targets, void *, int, int, const char *, void *stream) {
  if (strcmp(name, "Identity")) return kUnsupported;
  const Description &from = *inputs[0], &to = *outputs[0];
  bool packs = is_private(to);
  if (packs == is_private(from) || from.shape != to.shape || from.dtype != to.dtype) return kUnsupported;
  char *source = reachable(sources[0]), *target = reachable(targets[0]);
  if (packs) return enqueue(stream, std::bind(cast, to, source, target, true));
  return enqueue(stream, std::bind(cast, from, target, source, false));
}

int aclopCompileAndExecuteV2(const char *name, int ins, Description **inputs, void **sources, int outs,
                             Description **outputs, void **targets, void *, int, int, const char *, void *stream) {
  return aclopCompileAndExecute(name, ins, inputs, sources, outs, outputs, targets, nullptr, 0, 0, nullptr, stream);
}

}  // extern "C"

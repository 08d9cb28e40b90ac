#include "formats/pytorch/tensors.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "formats/torch_dtypes.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep::pytorch {
namespace {

constexpr std::string_view kRebuild = "torch._utils._rebuild_";
constexpr std::string_view kWithType = "torch._tensor._rebuild_from_type_v2";

[[noreturn]] void refuse(std::string_view what) {
  fail(ErrorCode::kUnsupported, "it is {}, which Shardkeep does not read", what);
}

std::string shown(std::string_view name) { return abbreviate(printable(name)); }

/// A function of torch._utils, without the common start of its name, and its arguments.
struct Rebuild {
  std::string_view function;
  const Object::Items* arguments;
  std::string_view subclass = {};
};

/// Looks through what makes a tensor a parameter, gives it a subclass or moves it to a device.
Rebuild unwrap(const Object* object) {
  for (int depth = 0; depth < 8 && is_tensor(*object); ++depth) {
    const bool has_type = object->name() == kWithType;
    const std::string_view name = has_type ? object->argument(0).name() : object->name();
    if (!name.starts_with(kRebuild)) refuse("a " + shown(object->argument(1).name()));
    const Rebuild call = {
        name.substr(kRebuild.size()),
        &(has_type ? object->argument(2) : object->part(Object::kArguments)).sequence(),
        has_type ? object->argument(1).name() : ""};
    const bool wraps =
        call.function.starts_with("parameter") || call.function == "device_tensor_from_cpu_tensor";
    if (!wraps || call.arguments->empty()) return call;
    object = call.arguments->front();
  }
  fail(ErrorCode::kCorrupt, "its pickle has something else where a tensor belongs");
}

void refuse_unless_dense(const Rebuild& call) {
  if (call.function == "tensor" || call.function == "tensor_v2" || call.function == "tensor_v3") {
    return;
  }
  if (call.subclass.ends_with(".DTensor"))
    refuse("a DTensor, with only one rank's part of its data");
  if (!call.subclass.empty()) refuse("a " + shown(call.subclass));
  if (call.function == "qtensor") refuse("a quantized tensor");
  if (call.function.starts_with("sparse")) refuse("a sparse tensor");
  if (call.function.starts_with("meta")) refuse("a tensor on the meta device, with no data");
  refuse("a tensor that is made by " + std::string(kRebuild) + shown(call.function));
}

bool is_row_major(const Dims& shape, const Dims& strides) {
  const Dims dense = row_major_strides(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return volume(shape) == 0;
  }
  return true;
}

}  // namespace

bool is_tensor(const Object& object) {
  return object.kind == Object::Kind::kCall &&
         (object.name().starts_with(kRebuild) || object.name() == kWithType);
}

TensorRecord read_tensor(const Object& object) {
  const Rebuild call = unwrap(&object);
  refuse_unless_dense(call);
  const Object::Items& arguments = *call.arguments;
  const bool names_dtype = call.function == "tensor_v3";
  if (arguments.size() < (names_dtype ? 7 : 4) || arguments[0]->kind != Object::Kind::kPersistent ||
      arguments[0]->items[0]->sequence().size() < 5) {
    fail(ErrorCode::kCorrupt, "a tensor in its pickle has the wrong arguments");
  }
  const Object::Items& id = arguments[0]->items[0]->sequence();
  if (id.size() > 5 && id[5]->kind != Object::Kind::kNone) refuse("a view from before PyTorch 0.4");
  if (const auto* flags =
          arguments.size() > (names_dtype ? 7 : 6) ? arguments.back()->pairs() : nullptr) {
    if (std::ranges::any_of(*flags, [](const Object* item) { return item->number != 0; })) {
      refuse("a view that is yet to be conjugated or negated");
    }
  }
  const std::string_view type = (names_dtype ? arguments[6] : id[1])->name();
  const auto dtype = dtype_from_torch(type);
  if (!dtype) refuse("a tensor of " + shown(type));

  const Dims shape = arguments[2]->counts();
  TensorRecord tensor = {id[2]->string(), *dtype, from_torch_counts(*dtype, shape),
                         arguments[1]->integer(), arguments[3]->counts()};
  check_tensor(tensor.dtype, tensor.shape);
  check_shape({tensor.offset});
  tensor.offset *= std::max(bit_width(*dtype) / 8, 1);
  if (tensor.strides.size() != shape.size()) {
    fail(ErrorCode::kCorrupt, "a tensor in its pickle has the wrong number of strides");
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) tensor.strides[axis] = 0;  // It can be anything.
  }
  if (is_row_major(shape, tensor.strides)) tensor.strides.clear();
  if (*dtype == DType::kF4 && !tensor.strides.empty()) refuse("a strided view of F4");
  return tensor;
}

std::optional<std::string> why_unreadable(const Key& key, const std::function<void()>& read) {
  const auto error = error_from(read);
  if (!error) return {};
  if (error->code() != ErrorCode::kUnsupported) fail(error->code(), "{}: {}", quote(key), *error);
  return error->what();
}

TensorRecord narrow(TensorRecord tensor, const Box& box) {
  check_box(tensor.dtype, tensor.shape, box);
  if (tensor.strides.empty()) tensor.strides = row_major_strides(tensor.shape);
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    const Dims skipped = {box.offset[axis], tensor.strides[axis]};
    check_shape(skipped);
    tensor.offset += byte_size(tensor.dtype, skipped);
    check_shape({tensor.offset});
  }
  tensor.shape = box.extent;
  if (is_row_major(tensor.shape, tensor.strides)) tensor.strides.clear();
  if (tensor.dtype == DType::kF4 && !tensor.strides.empty()) refuse("a strided view of F4");
  return tensor;
}

std::int64_t element_bytes(const Object& storage_class) {
  const std::string_view name = storage_class.name();
  if (const auto dtype = dtype_from_torch(name)) return std::max(bit_width(*dtype) / 8, 1);
  if (name == "torch.ComplexDoubleStorage") return 16;
  return name == "torch.QInt32Storage" ? 4 : 1;
}

}  // namespace shardkeep::pytorch

#include "formats/torch_dtypes.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "tensor/box.h"

namespace shardkeep::pytorch {
namespace {

constexpr auto kNames = std::to_array<DTypeNames>({
    {DType::kBool, "bool", "BoolStorage", "b1"},
    {DType::kU8, "uint8", "ByteStorage", "u1"},
    {DType::kI8, "int8", "CharStorage", "i1"},
    {DType::kU16, "uint16", "", "u2"},
    {DType::kI16, "int16", "ShortStorage", "i2"},
    {DType::kU32, "uint32", "", "u4"},
    {DType::kI32, "int32", "IntStorage", "i4"},
    {DType::kU64, "uint64", "", "u8"},
    {DType::kI64, "int64", "LongStorage", "i8"},
    {DType::kF16, "float16", "HalfStorage", "f2"},
    {DType::kBF16, "bfloat16", "BFloat16Storage", ""},
    {DType::kF32, "float32", "FloatStorage", "f4"},
    {DType::kF64, "float64", "DoubleStorage", "f8"},
    {DType::kC64, "complex64", "ComplexFloatStorage", "c8"},
    {DType::kF8E4M3, "float8_e4m3fn", "", ""},
    {DType::kF8E5M2, "float8_e5m2", "", ""},
    {DType::kF8E8M0, "float8_e8m0fnu", "", ""},
    {DType::kF8E4M3Fnuz, "float8_e4m3fnuz", "", ""},
    {DType::kF8E5M2Fnuz, "float8_e5m2fnuz", "", ""},
    {DType::kF4, "float4_e2m1fn_x2", "", ""},
});

std::optional<DType> find(std::string_view name, std::string_view DTypeNames::* column) {
  const auto* row = std::ranges::find(kNames, name, column);
  return name.empty() || row == kNames.end() ? std::nullopt : std::optional(row->dtype);
}

}  // namespace

const DTypeNames& names_of(DType dtype) {
  const auto* row = std::ranges::find(kNames, dtype, &DTypeNames::dtype);
  if (row == kNames.end()) fail(ErrorCode::kUnsupported, "PyTorch has no {}", to_string(dtype));
  return *row;
}

// Old versions kept the storages of a GPU in the module torch.cuda.
std::optional<DType> dtype_from_torch(std::string_view name) {
  if (!name.starts_with("torch.")) return {};
  name.remove_prefix(name.rfind('.') + 1);
  return find(name, name.ends_with("Storage") ? &DTypeNames::storage : &DTypeNames::torch);
}

std::optional<DType> dtype_from_numpy(std::string_view name) {
  return find(name, &DTypeNames::numpy);
}

Dims from_torch_counts(DType dtype, Dims counts) {
  if (dtype != DType::kF4) return counts;
  if (counts.empty()) fail(ErrorCode::kUnsupported, "it is a pair of F4 with no axis");
  check_shape({counts.back()});
  counts.back() *= 2;
  return counts;
}

Dims to_torch_counts(DType dtype, Dims counts) {
  if (dtype != DType::kF4) return counts;
  if (counts.empty() || counts.back() % 2 != 0) {
    fail(ErrorCode::kUnsupported, "PyTorch holds F4 only in pairs along the last axis");
  }
  counts.back() /= 2;
  return counts;
}

}  // namespace shardkeep::pytorch
